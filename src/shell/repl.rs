//! The interactive shell.

use runfold::complete_statements;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::output::note;
use crate::script::Shell;
use crate::{Result, report};

pub async fn run(shell: &Shell) -> Result {
    let (mut editor, mut pending) = (DefaultEditor::new()?, String::new());
    note(format_args!("Runfold {}. End a statement with ';'. Leave with \\q or Ctrl-D.", env!("CARGO_PKG_VERSION")));
    loop {
        let prompt = match (pending.is_empty(), shell.session.in_transaction()) {
            (false, _) => "     ... ",
            (true, false) => "runfold> ",
            (true, true) => "runfold*> ",
        };
        let line = match editor.readline(prompt) {
            Ok(line) if pending.is_empty() && matches!(line.trim().trim_end_matches(';'), "\\q" | "quit" | "exit") => {
                break;
            }
            Ok(line) if pending.is_empty() && line.trim_start().starts_with('\\') => {
                note(format_args!("The only backslash command is \\q. Try SHOW TABLES; or DESCRIBE name;"));
                continue;
            }
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                pending.clear();
                continue;
            }
            Err(ReadlineError::Eof) => break,
            Err(error) => return Err(error.into()),
        };
        pending = format!("{pending}{line}\n");
        let (statements, rest) = complete_statements(&pending);
        for sql in statements {
            editor.add_history_entry(sql)?;
            let outcome = tokio::select! {
                outcome = shell.run_statement(sql) => outcome,
                _ = tokio::signal::ctrl_c() => Err("cancelled".into()),
            };
            if let Err(error) = outcome {
                report(&*error);
                break;
            }
        }
        pending = rest.to_owned();
    }
    if shell.session.in_transaction() {
        note(format_args!("The open transaction was rolled back."));
    }
    Ok(())
}
