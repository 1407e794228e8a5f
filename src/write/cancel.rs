//! Cancelling a statement, but never one whose commit has begun.

use std::cell::Cell;

use crate::error::{Error, ErrorKind, Result, code};

tokio::task_local! {
    static IS_COMMITTING: Cell<bool>;
}

pub(super) fn set_committing(is_committing: bool) {
    // Most statements have nobody who could cancel them.
    let _ = IS_COMMITTING.try_with(|flag| flag.set(is_committing));
}

/// Runs a statement until `cancelled` is ready. If its commit has begun by then, it is awaited instead,
/// so the error for a cancelled statement always means that nothing was changed.
pub async fn unless_cancelled<T, E: From<Error>>(
    statement: impl Future<Output = Result<T, E>>,
    cancelled: impl Future<Output = ()>,
) -> Result<T, E> {
    let race = async {
        let mut statement = std::pin::pin!(statement);
        tokio::select! {
            biased;
            () = cancelled => {}
            outcome = &mut statement => return outcome,
        }
        if IS_COMMITTING.with(Cell::get) {
            return statement.await;
        }
        Err(Error::new(ErrorKind::Limit, "the statement was cancelled").coded(code::CANCELLED).into())
    };
    IS_COMMITTING.scope(Cell::new(false), race).await
}
