//! The interactive shell.

use std::path::PathBuf;

use runfold::unless_cancelled;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config};

use crate::Result;
use crate::commands::Flow;
use crate::editor::Editor;
use crate::messages::{note, report};
use crate::script::Shell;

const HISTORY_ENTRIES: usize = 2000;

fn history_file() -> Option<PathBuf> {
    let folder = dirs::state_dir().or_else(dirs::data_local_dir)?.join("runfold");
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("history"))
}

pub async fn run(shell: &mut Shell) -> Result {
    let config = Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_ENTRIES)?.build();
    let (mut editor, history) = (rustyline::Editor::<Editor, FileHistory>::with_config(config)?, history_file());
    editor.set_helper(Some(Editor(shell.database.clone())));
    // The shell works without its history.
    history.iter().for_each(|file| _ = editor.load_history(file));
    note(format_args!("Runfold {}. End a statement with ';'. \\? is help, and \\q leaves.", env!("CARGO_PKG_VERSION")));
    loop {
        let text = match editor.readline(if shell.session.in_transaction() { "runfold*> " } else { "runfold> " }) {
            Ok(text) => text,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        };
        editor.add_history_entry(text.trim_end())?;
        history.iter().for_each(|file| _ = editor.append_history(file));
        let was_interrupted = std::cell::Cell::new(false);
        let interrupted = async { was_interrupted.set(tokio::signal::ctrl_c().await.is_ok()) };
        match unless_cancelled(shell.run_reader(text.as_bytes(), None, 0), interrupted).await {
            Ok(Flow::Continue) => {}
            Ok(Flow::Quit) => break,
            // Ctrl-C is how a watch is meant to end.
            Err(_) if was_interrupted.get() && text.trim_start().starts_with("\\watch") => {}
            Err(error) => report(&*error),
        }
    }
    if shell.session.in_transaction() {
        note(format_args!("The open transaction was rolled back."));
    }
    Ok(())
}
