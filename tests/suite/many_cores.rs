//! What a batch costs the shared board, counted rather than timed, however many workers wait at it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, LockResult, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};

use futures::{StreamExt, stream};

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "../../src/driver/board.rs"]
mod board;

use board::{Board, Round};

thread_local! {
    static LOCKS: Cell<usize> = const { Cell::new(0) };
}

struct BoardMutex<T>(Mutex<T>);

impl<T> BoardMutex<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        LOCKS.set(LOCKS.get() + 1);
        self.0.lock()
    }
}

/// Puts its worker into the queue of those to poll.
struct Alarm(usize, Arc<Mutex<VecDeque<usize>>>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push_back(self.0);
    }
}

/// The wake-ups and the locks it takes for so many workers to drain one slow input, which gives a batch
/// only once all of them are idle.
fn cost(workers: usize, batches: usize) -> (usize, usize) {
    let (feed, input) = futures::channel::mpsc::unbounded();
    let board =
        Board::<(), (), ()>::new(stream::iter([Ok(Round::Inputs(vec![input.boxed()]))]).boxed(), workers);
    let queue = Arc::new(Mutex::new((0..workers).collect::<VecDeque<_>>()));
    let wakers: Vec<Waker> =
        (0..workers).map(|worker| Arc::new(Alarm(worker, Arc::clone(&queue))).into()).collect();
    let (mut polls, mut done) = (0, 0);
    LOCKS.set(0);
    for _ in 0..=batches {
        while let Some(worker) = { queue.lock().unwrap().pop_front() } {
            polls += 1;
            while let Poll::Ready(work) = board.poll_claim(worker, &mut Context::from_waker(&wakers[worker]))
            {
                done += usize::from(work.unwrap().is_some());
            }
        }
        feed.unbounded_send(Ok(())).unwrap();
    }
    assert_eq!(done, batches);
    (polls, LOCKS.get())
}

#[test]
fn a_batch_costs_the_same_from_2_to_128_workers() {
    let per_batch = |workers: usize| {
        let (few, more) = (cost(workers, 10), cost(workers, 110));
        ((more.0 - few.0) / 100, (more.1 - few.1) / 100)
    };
    let (wake_ups, locks) = per_batch(2);
    assert!(wake_ups <= 4, "{wake_ups} wake-ups and {locks} locks a batch");
    for workers in [8, 32, 128] {
        assert_eq!(per_batch(workers), (wake_ups, locks), "with {workers} workers");
    }
}
