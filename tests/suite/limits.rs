//! The limits of a process: its open files, and signals.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::shell::{Outcome, skewjoin};
use crate::support::assert_contains;

/// Each side has 16 MB.
const JOIN: &str = "SELECT count(*), sum(a.v - b.v) FROM (SELECT i * 7 AS k, i AS v FROM range(1000000) t(i)) a \
                    JOIN (SELECT i * 7 AS k, i + 1 AS v FROM range(1000000) t(i)) b ON a.k = b.k";

#[test]
fn spilling_on_many_partitions_keeps_few_files_open() {
    for threshold in ["10MB", "-1"] {
        let script = format!(
            "SET datafusion.execution.target_partitions = 32; SET skewjoin.broadcast_threshold = '{threshold}'; {JOIN}"
        );
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_skewjoin")]);
        command.args(["--quiet", "--format", "csv", "--memory-limit", "16m", "-c", &script]);
        assert_contains(&Outcome::of(&mut command, "").success(), "1000000,-1000000");
    }
}

fn files_under(folder: &Path) -> usize {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| if entry.path().is_dir() { files_under(&entry.path()) } else { 1 }).sum()
}

#[test]
fn a_signal_leaves_no_spill_file() {
    for (signal, status) in [("-INT", 130), ("-TERM", 143)] {
        let folder = tempfile::tempdir().unwrap();
        let endless = JOIN.replace("1000000", "1000000000");
        let mut shell = skewjoin();
        shell.env("TMPDIR", folder.path()).args(["--memory-limit", "8m", "-c", &endless]);
        let mut shell = shell.stdout(Stdio::null()).spawn().unwrap();
        while files_under(folder.path()) == 0 {
            assert_eq!(shell.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill {signal} {}", shell.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!((shell.wait().unwrap().code(), files_under(folder.path())), (Some(status), 0));
    }
}
