//! Sharing work between the output partitions of a join.
//!
//! DataFusion may poll partitions in any order, stop polling one, or never start it. So:
//! - no worker waits for another to be polled: whoever is polled drives the inputs and the director;
//! - a suspended worker holds nothing that others need: a stream is taken only for the length of
//!   one `poll_next`, and a [`Claim`] must be dropped before its holder awaits anything;
//! - a piece of work wakes one idle worker, which may not heed it, so the others must poll now and then.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::StreamExt;
use futures::stream::BoxStream;

use super::BoardMutex as Mutex;

/// What the director posts. It is next polled when all of it, and all that it led to, is done.
pub enum Round<T, J, E> {
    /// Streams whose items are work.
    Inputs(Vec<BoxStream<'static, Result<T, E>>>),
    /// A job of so many steps.
    Steps(J, usize),
}

/// One piece of work.
pub enum Work<T, J> {
    Item(T),
    Step(J, usize),
}

/// Hands out work from one round after another.
pub struct Board<T, J, E> {
    state: Arc<Mutex<State<T, J, E>>>,
    /// Kept apart from `state`, which the streams' wakers refer to. Slot 0 is the director.
    slots: Mutex<Vec<Option<Slot<T, J, E>>>>,
}

enum Event<T, J, E> {
    Item(T),
    Round(Round<T, J, E>),
}

struct Slot<T, J, E> {
    stream: BoxStream<'static, Result<Event<T, J, E>, E>>,
    waker: Waker,
}

const DIRECTOR: usize = 0;

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Ready,
    Polling { woken: bool },
    Parked,
    Ended,
}

struct State<T, J, E> {
    statuses: Vec<Status>,
    items: VecDeque<T>,
    jobs: VecDeque<(J, Range<usize>)>,
    claims: usize,
    open_inputs: usize,
    /// The idle workers, by number.
    waiting: Vec<(usize, Waker)>,
    failure: Option<E>,
}

impl<T, J, E> State<T, J, E> {
    fn round_is_over(&self) -> bool {
        self.claims == 0 && self.items.is_empty() && self.jobs.is_empty() && self.open_inputs == 0
    }

    /// A worker tries its own input first, so that streams stay on one core while they last.
    fn ready_slot(&self, worker: usize) -> Option<usize> {
        let inputs = self.statuses.len() - 1;
        let mut slots = (0..inputs).map(|i| 1 + (worker + i) % inputs);
        let ready = |slot: &usize| self.statuses[*slot] == Status::Ready;
        slots.find(ready).or_else(|| Some(DIRECTOR).filter(|slot| ready(slot) && self.round_is_over()))
    }

    /// One for each of so many new pieces of work. Those that began to wait last are the warmest.
    fn take_waiting(&mut self, pieces: usize) -> Waiting {
        let first = self.waiting.len().saturating_sub(pieces);
        Waiting(self.waiting.drain(first..).map(|(_, waker)| waker).collect())
    }
}

/// Workers to wake once the lock is released.
#[must_use]
#[derive(Default)]
struct Waiting(Vec<Waker>);

impl Waiting {
    /// Whether there were any.
    fn wake(self) -> bool {
        let any = !self.0.is_empty();
        self.0.into_iter().for_each(Waker::wake);
        any
    }
}

struct SlotWaker<T, J, E> {
    state: Arc<Mutex<State<T, J, E>>>,
    slot: usize,
}

/// Nothing that can panic runs under the lock, so it is never poisoned.
fn with<S, R>(mutex: &Mutex<S>, change: impl FnOnce(&mut S) -> R) -> R {
    change(&mut mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
}

impl<T, J, E> Wake for SlotWaker<T, J, E> {
    fn wake(self: Arc<Self>) {
        let waiting = with(&self.state, |state| {
            match state.statuses.get_mut(self.slot) {
                Some(Status::Polling { woken }) => *woken = true,
                Some(status @ Status::Parked) => {
                    *status = Status::Ready;
                    return state.take_waiting(1);
                }
                _ => {}
            }
            Waiting::default()
        });
        waiting.wake();
    }
}

/// Keeps the round open while a piece of work is being done.
pub struct Claim<'a, T, J, E>(&'a Board<T, J, E>);

impl<T, J, E> Drop for Claim<'_, T, J, E> {
    fn drop(&mut self) {
        let waiting = with(&self.0.state, |state| {
            state.claims -= 1;
            if state.round_is_over() { state.take_waiting(1) } else { Waiting::default() }
        });
        waiting.wake();
    }
}

/// The work and its claim; `None` when all rounds are done.
pub type Claimed<'a, T, J, E> = Result<Option<(Work<T, J>, Claim<'a, T, J, E>)>, E>;

/// What a worker finds on the board.
enum Found<T, J, E> {
    Work(Work<T, J>),
    Slot(usize),
    Nothing,
    End(Option<E>),
}

impl<T: Send + 'static, J: Clone + Send + 'static, E: Clone + Send + 'static> Board<T, J, E> {
    pub fn new(director: BoxStream<'static, Result<Round<T, J, E>, E>>, workers: usize) -> Self {
        let state = State {
            statuses: vec![Status::Ready],
            items: VecDeque::new(),
            jobs: VecDeque::new(),
            claims: 0,
            open_inputs: 0,
            waiting: Vec::with_capacity(workers),
            failure: None,
        };
        let board = Self { state: Arc::new(Mutex::new(state)), slots: Mutex::new(Vec::new()) };
        let director = board.slot(DIRECTOR, director.map(|round| round.map(Event::Round)).boxed());
        with(&board.slots, |slots| slots.push(director));
        board
    }

    fn slot(
        &self,
        slot: usize,
        stream: BoxStream<'static, Result<Event<T, J, E>, E>>,
    ) -> Option<Slot<T, J, E>> {
        Some(Slot { stream, waker: Arc::new(SlotWaker { state: Arc::clone(&self.state), slot }).into() })
    }

    pub fn poll_claim(&self, worker: usize, cx: &mut Context) -> Poll<Claimed<'_, T, J, E>> {
        loop {
            let slot = match with(&self.state, |state| Self::find(state, worker, cx.waker())) {
                Found::Work(work) => return Poll::Ready(Ok(Some((work, Claim(self))))),
                Found::End(failure) => return Poll::Ready(failure.map_or(Ok(None), Err)),
                Found::Nothing => return Poll::Pending,
                Found::Slot(slot) => slot,
            };
            // Tokio runs a task that we wake on our own thread, after us. Stepping aside lets it
            // start, and lets an idle thread take us.
            if self.poll_slot(slot) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }

    fn find(state: &mut State<T, J, E>, worker: usize, waker: &Waker) -> Found<T, J, E> {
        state.waiting.retain(|(idle, _)| *idle != worker);
        if state.failure.is_some() || state.statuses[DIRECTOR] == Status::Ended {
            return Found::End(state.failure.clone());
        }
        // Newest item first: it is the one that this worker has just read into its cache.
        let work = state.items.pop_back().map(Work::Item).or_else(|| {
            let (job, steps) = state.jobs.front_mut()?;
            let (step, last) = (steps.next()?, steps.start == steps.end);
            let job = if last { state.jobs.pop_front()?.0 } else { job.clone() };
            Some(Work::Step(job, step))
        });
        if let Some(work) = work {
            state.claims += 1;
            return Found::Work(work);
        }
        if let Some(slot) = state.ready_slot(worker) {
            state.statuses[slot] = Status::Polling { woken: false };
            return Found::Slot(slot);
        }
        state.waiting.push((worker, waker.clone()));
        Found::Nothing
    }

    /// Polls a stream that this worker has marked as `Polling`. Returns whether to step aside.
    fn poll_slot(&self, index: usize) -> bool {
        let Some(mut slot) = with(&self.slots, |slots| slots.get_mut(index)?.take()) else {
            return false; // The board has failed meanwhile.
        };
        let polled = slot.stream.poll_next_unpin(&mut Context::from_waker(&slot.waker));
        if matches!(polled, Poll::Pending | Poll::Ready(Some(Ok(_)))) {
            let unwanted = with(&self.slots, |slots| match slots.get_mut(index) {
                Some(place) => place.replace(slot),
                None => Some(slot),
            });
            drop(unwanted);
        } else {
            drop(slot);
        }
        let settle = |status: Status, pieces: usize, change: &mut dyn FnMut(&mut State<T, J, E>)| {
            with(&self.state, |state| {
                change(state);
                state.statuses[index] = status;
                state.take_waiting(pieces)
            })
            .wake()
        };
        match polled {
            Poll::Pending => self.park(index),
            Poll::Ready(None) => match index {
                DIRECTOR => settle(Status::Ended, usize::MAX, &mut |_| {}),
                _ => settle(Status::Ended, 1, &mut |state| state.open_inputs -= 1),
            },
            Poll::Ready(Some(Err(error))) => {
                self.fail(error);
                false
            }
            Poll::Ready(Some(Ok(Event::Item(item)))) => {
                let mut item = Some(item);
                settle(Status::Ready, 1, &mut |state| state.items.extend(item.take()))
            }
            Poll::Ready(Some(Ok(Event::Round(Round::Steps(job, steps))))) => {
                let mut job = (steps > 0).then_some((job, 0..steps));
                settle(Status::Ready, steps, &mut |state| state.jobs.extend(job.take()))
            }
            Poll::Ready(Some(Ok(Event::Round(Round::Inputs(inputs))))) => {
                let count = inputs.len();
                let inputs = inputs.into_iter().zip(1..);
                let mut inputs: Vec<_> = inputs
                    .map(|(input, slot)| self.slot(slot, input.map(|item| item.map(Event::Item)).boxed()))
                    .collect();
                with(&self.slots, |slots| {
                    if !slots.is_empty() {
                        slots.truncate(1);
                        slots.append(&mut inputs);
                    }
                });
                settle(Status::Ready, usize::MAX, &mut |state| {
                    (state.statuses, state.open_inputs) = (vec![Status::Ready; 1 + count], count)
                })
            }
        }
    }

    /// A stream that woke itself is yielding, and so must the worker.
    fn park(&self, slot: usize) -> bool {
        let (woken, waiting) = with(&self.state, |state| {
            let woken = state.statuses[slot] == Status::Polling { woken: true };
            state.statuses[slot] = if woken { Status::Ready } else { Status::Parked };
            (woken, if woken { state.take_waiting(1) } else { Waiting::default() })
        });
        waiting.wake();
        woken
    }

    /// Adds a job to the round of a claim. Returns whether that woke other workers.
    pub fn share(&self, _claim: &Claim<T, J, E>, job: J, steps: usize) -> bool {
        let waiting = with(&self.state, |state| {
            if steps > 0 && state.failure.is_none() {
                state.jobs.push_back((job, 0..steps));
            }
            state.take_waiting(steps)
        });
        waiting.wake()
    }

    /// Gives every worker this error, and drops all work. Call it before dropping the claim of
    /// the work that failed, or others could take the round for complete.
    pub fn fail(&self, error: E) {
        let waiting = with(&self.state, |state| {
            state.failure.get_or_insert(error);
            state.take_waiting(usize::MAX)
        });
        self.clear();
        waiting.wake();
    }
}

impl<T, J, E> Board<T, J, E> {
    fn clear(&self) {
        drop(with(&self.state, |state| (std::mem::take(&mut state.items), std::mem::take(&mut state.jobs))));
        drop(with(&self.slots, std::mem::take));
    }
}

impl<T, J, E> Drop for Board<T, J, E> {
    /// A stream's waker may outlive the board, and must not keep work alive.
    fn drop(&mut self) {
        self.clear();
    }
}
