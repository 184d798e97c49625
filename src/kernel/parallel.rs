//! Spreading the steps of a build over the runtime's threads.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use parking_lot::Mutex;

use super::Resources;

/// Maps `items` on up to `workers` tasks, keeping their order. The tasks yield between items, so
/// dropping the future stops the work promptly.
pub(crate) async fn parallel<I, O>(
    workers: usize,
    items: Vec<I>,
    work: impl Fn(I) -> O + Send + Sync + 'static,
) -> Result<Vec<O>>
where
    I: Send + 'static,
    O: Send + 'static,
{
    if items.len() <= 1 {
        return Ok(items.into_iter().map(work).collect());
    }
    let workers = workers.clamp(1, items.len());
    let shared = Arc::new((Mutex::new(items.into_iter().enumerate()), work));
    let spawn = |_| {
        let shared = Arc::clone(&shared);
        SpawnedTask::spawn(async move {
            let (queue, work) = &*shared;
            let next = || queue.lock().next();
            let mut done = Vec::new();
            while let Some((position, item)) = next() {
                done.push((position, work(item)));
                tokio::task::yield_now().await;
            }
            done
        })
    };
    let mut done = Vec::new();
    for task in (0..workers).map(spawn).collect::<Vec<_>>() {
        done.extend(joined(task).await?);
    }
    done.sort_unstable_by_key(|(position, _)| *position);
    Ok(done.into_iter().map(|(_, output)| output).collect())
}

/// The result of a task, whose panic becomes the caller's.
pub(crate) async fn joined<T: 'static>(task: SpawnedTask<T>) -> Result<T> {
    task.join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))
}

/// Groups consecutive items into units of work.
pub(crate) fn morsels<I>(items: Vec<I>, rows: impl Fn(&I) -> usize, resources: Resources) -> Vec<Vec<I>> {
    let morsel_rows = resources.morsel_rows(items.iter().map(&rows).sum());
    let mut morsels: Vec<Vec<I>> = Vec::new();
    let mut room = 0usize;
    for item in items {
        if room == 0 {
            morsels.push(Vec::new());
            room = morsel_rows;
        }
        room = room.saturating_sub(rows(&item));
        let last = morsels.len() - 1;
        morsels[last].push(item);
    }
    morsels
}
