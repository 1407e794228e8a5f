//! Getting long work onto all of tokio's threads.

/// Lets another thread run the task that this one has just woken.
///
/// Tokio keeps the last task woken for the same thread, where it would wait out the waker's long work
/// while other threads idle. An empty task takes its place there.
pub fn share_woken() {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(async {});
    }
}
