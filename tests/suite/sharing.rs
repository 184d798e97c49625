//! The work-sharing protocol, under every interleaving that shuttle tries.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use shuttle::sync::Mutex as BoardMutex;

#[path = "../../src/driver/board.rs"]
mod board;

use board::{Board, Round, Work};

type Failure = &'static str;

/// Each item leads to a job of as many steps.
const INPUTS: [&[usize]; 2] = [&[2, 0], &[3]];
const WORK: usize = 3 + 5;
const FINAL_STEPS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Expand,
    Final,
}

#[derive(Clone, Copy, PartialEq)]
enum Worker {
    Diligent,
    /// Polls whether or not it was woken, as a real worker does now and then.
    Impatient,
    /// Does at most one piece of work, and is never polled again, even if it was pending.
    Quitter,
    /// Fails the first piece of work that it gets.
    Failing,
}

struct Model {
    board: Board<usize, Job, Failure>,
    done: Arc<AtomicUsize>,
}

impl Model {
    fn new(workers: usize) -> Arc<Self> {
        // The first input is fed from another thread, so it is sometimes pending.
        let (feed, fed) = futures::channel::mpsc::unbounded();
        shuttle::thread::spawn(move || {
            INPUTS[0].iter().for_each(|item| drop(feed.unbounded_send(Ok(*item))))
        });
        let inputs: Vec<BoxStream<_>> =
            vec![fed.boxed(), stream::iter(INPUTS[1].iter().copied().map(Ok)).boxed()];
        let done = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&done);
        let last = stream::once(async move {
            assert_eq!(counted.load(SeqCst), WORK, "the director resumed before its round was over");
            Ok(Round::Steps(Job::Final, FINAL_STEPS))
        });
        Arc::new(Self {
            board: Board::new(stream::iter([Ok(Round::Inputs(inputs))]).chain(last).boxed(), workers),
            done,
        })
    }

    fn work(&self, number: usize, kind: Worker) -> Result<(), Failure> {
        loop {
            let claim = poll_fn(|cx| self.board.poll_claim(number, cx));
            let claimed = if kind == Worker::Quitter {
                claim.now_or_never().unwrap_or(Ok(None))
            } else if kind == Worker::Impatient {
                let Some(claimed) = claim.now_or_never() else {
                    shuttle::thread::yield_now();
                    continue;
                };
                claimed
            } else {
                shuttle::future::block_on(claim)
            };
            let Some((work, claim)) = claimed? else { return Ok(()) };
            shuttle::thread::yield_now();
            if kind == Worker::Failing {
                self.board.fail("broken");
                continue;
            }
            match work {
                Work::Item(steps) => drop(self.board.share(&claim, Job::Expand, steps)),
                Work::Step(job, step) => assert!(step < if job == Job::Final { FINAL_STEPS } else { 3 }),
            }
            self.done.fetch_add(1, SeqCst);
            if kind == Worker::Quitter {
                return Ok(());
            }
        }
    }
}

/// Shuttle itself reports a deadlock.
fn check(workers: [Worker; 3]) {
    let scenario = move || {
        let model = Model::new(workers.len());
        let spawn = |(number, kind): (usize, Worker)| {
            let model = Arc::clone(&model);
            shuttle::thread::spawn(move || {
                let outcome = model.work(number, kind);
                // Whoever sees a clean end must find all the work done, exactly once.
                assert!(
                    kind == Worker::Quitter
                        || outcome.is_err()
                        || model.done.load(SeqCst) == WORK + FINAL_STEPS
                );
                assert!(outcome.is_ok() || workers.contains(&Worker::Failing));
            })
        };
        workers
            .into_iter()
            .enumerate()
            .map(spawn)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    };
    shuttle::check_random_with_seed(scenario, 1, 2000);
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new_from_seed(1, 3, 2000), Default::default())
        .run(scenario);
}

#[test]
fn all_work_is_done_once_and_rounds_keep_their_order() {
    check([Worker::Diligent; 3]);
}

#[test]
fn workers_that_stop_polling_hold_nobody_up() {
    check([Worker::Quitter, Worker::Impatient, Worker::Quitter]);
}

#[test]
fn a_failure_never_looks_like_a_clean_end() {
    check([Worker::Failing, Worker::Diligent, Worker::Diligent]);
}
