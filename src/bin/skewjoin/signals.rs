//! Ending a command on Ctrl-C or SIGTERM, so that its spill files are deleted.

use std::process::ExitCode;
use std::time::Duration;

use datafusion::common::Result;
use tokio::signal;

/// A command that is blocked, say on its input, gets this long to notice.
const GRACE: Duration = Duration::from_secs(2);

/// Runs `command`, and drops it at either signal. The exit status is then the usual one.
pub async fn until_stopped(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let signal = next_signal()?;
    let watcher = tokio::spawn(async move {
        let status = 128 + signal.await;
        std::thread::spawn(move || {
            std::thread::sleep(GRACE);
            std::process::exit(status.into());
        });
        status
    });
    tokio::select! {
        outcome = command => outcome,
        Ok(status) = watcher => Ok(status.into()),
    }
}

/// Listens from now on, and gives the number of the signal.
#[cfg(unix)]
fn next_signal() -> Result<impl Future<Output = u8>> {
    use signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
        }
    })
}

#[cfg(windows)]
fn next_signal() -> Result<impl Future<Output = u8>> {
    let mut interrupt = signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await.map_or(0, |()| 2) })
}
