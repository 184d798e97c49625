//! What a join did, for programs.

use std::fmt;

use datafusion::common::JoinType;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr_common::physical_expr::fmt_sql;
use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use serde::{Deserialize, Serialize};

use crate::join::{Condition, Plan, leaves, table_names, table_rows};
use crate::side::{PerSide, Side};
use crate::size::Size;

/// How a join brings matching rows together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// One side is built into a table that all partitions share. Nothing is shuffled.
    Broadcast,
    /// A hybrid hash join: what doesn't fit in memory goes to disk.
    Partitioned,
    /// Both sides are shuffled by key, sorted and merged.
    SortMerge,
    /// Both sides are shuffled by key, and each partition builds a table of its own.
    ShuffledHash,
    /// Like `Broadcast`, for a cross join or one without an equality.
    NestedLoop,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Strategy::Broadcast => "broadcast",
            Strategy::Partitioned => "partitioned",
            Strategy::SortMerge => "sort_merge",
            Strategy::ShuffledHash => "shuffled_hash",
            Strategy::NestedLoop => "nested_loop",
        })
    }
}

/// A frequent key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HotKey {
    /// The value as a SQL literal, or a list of them in parentheses.
    pub key: String,
    /// Its share of the rows of its side, from 0 to 1. `None` for a key that was declared hot.
    pub share: Option<f64>,
}

impl fmt::Display for HotKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.share {
            Some(share) => write!(f, "{} ({:.1}%)", self.key, share * 100.0),
            None => write!(f, "{} (declared)", self.key),
        }
    }
}

/// One input of a join. Hot keys and shares are recorded in full only under `skewjoin.diagnostics`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputReport {
    /// The tables that it reads from files, named after the file or its folder.
    #[serde(default)]
    pub tables: Vec<String>,
    /// The rows of those tables, if their statistics tell.
    pub table_rows: Option<usize>,
    /// Set if it scanned Parquet files.
    pub pruned: Option<PruningReport>,
    /// The size that the planner expected.
    pub estimate: Option<Size>,
    /// The size that the join read.
    pub size: Option<Size>,
    /// The most frequent keys.
    pub hot_keys: Vec<HotKey>,
    /// The share of rows with a NULL in the key.
    pub null_share: Option<f64>,
    /// The share of rows that found no match.
    pub unmatched_share: Option<f64>,
}

impl InputReport {
    /// Adds those that `plan` reads.
    pub(crate) fn add_tables(&mut self, plan: &Plan) {
        self.tables.extend(table_names(plan));
        self.table_rows = table_rows(plan).map(|rows| rows + self.table_rows.unwrap_or(0));
        for metric in leaves(plan).into_iter().filter_map(|leaf| leaf.metrics()).flatten() {
            let MetricValue::PruningMetrics { name, pruning_metrics: counts } = metric.value() else {
                continue;
            };
            let pruned = self.pruned.get_or_insert_default();
            let (skipped, all) = match name.as_ref() {
                "files_ranges_pruned_statistics" => (&mut pruned.files, &mut pruned.all_files),
                "row_groups_pruned_statistics" => (&mut pruned.row_groups, &mut pruned.all_row_groups),
                _ => continue,
            };
            (*skipped, *all) = (*skipped + counts.pruned(), *all + counts.pruned() + counts.matched());
        }
    }
}

/// What scans skipped without reading it. A large file counts once for each piece that it was cut into.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PruningReport {
    /// The files skipped.
    pub files: usize,
    /// The files considered.
    pub all_files: usize,
    /// The row groups skipped, in the other files.
    pub row_groups: usize,
    /// The row groups of those files.
    pub all_row_groups: usize,
}

/// How a shuffle treated hot keys.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SaltingReport {
    /// How many keys were split.
    pub salted_keys: usize,
    /// The hottest of them.
    pub hottest: Vec<HotKey>,
    /// Whether rows with NULL keys were spread over all partitions.
    pub spreads_nulls: bool,
    /// The rows added by copying.
    pub copied_rows: usize,
    /// Why nothing was split, or why some hot key wasn't.
    pub unsplit: Option<String>,
}

/// How a join beneath an aggregate merged its input rows, so as not to form their pairs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FoldReport {
    /// The rows, of either side, that were folded.
    pub rows_before: usize,
    /// The rows that they became.
    pub rows_after: usize,
}

/// The place of a join in the order that a [`JoinGraphExec`](crate::JoinGraphExec) chose.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OrderReport {
    /// Counts from 1, and is greater than that of each join beneath.
    pub step: usize,
    /// The joins of the graph.
    pub steps: usize,
    /// The whole order, such as `(nation JOIN region) JOIN supplier`.
    pub order: String,
    /// Whether the query has the same order.
    pub is_as_written: bool,
    /// The rows that this join was expected to give.
    pub expected_rows: usize,
    /// Why it has this place.
    pub reason: String,
}

/// The rows of one partition of a join.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionReport {
    /// The rows of both sides in a shuffle; otherwise the probe rows that the partition took.
    pub input_rows: usize,
    /// The rows that it emitted.
    pub output_rows: usize,
}

/// The part of a join that one task of a cluster ran.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TaskReport {
    /// Both inputs together.
    pub input: Size,
    /// The rows that it emitted.
    pub output_rows: usize,
}

/// The plan and the course of one join. See [`join_reports`](crate::join_reports).
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JoinReport {
    /// The name of the plan node.
    pub operator: String,
    /// `Inner`, `Left`, `LeftSemi` and so on. The planner may have swapped the sides.
    pub join_type: String,
    /// The equalities, such as `id = user_id`.
    pub on: Vec<String>,
    /// The rest of the condition.
    pub filter: Option<String>,
    /// The time that it worked, its build included, summed over partitions.
    #[serde(default)]
    pub compute_ms: f64,
    /// The strategy at plan time.
    pub planned: Strategy,
    /// The side that was planned to be broadcast.
    pub planned_build: Option<Side>,
    /// The strategy that ran; `None` until it has.
    pub strategy: Option<Strategy>,
    /// The side that was built.
    pub build: Option<Side>,
    /// Why that strategy ran.
    pub reason: String,
    /// The two inputs.
    pub inputs: PerSide<InputReport>,
    /// The rows emitted.
    pub output_rows: Option<usize>,
    /// Set if the join shuffled.
    pub salting: Option<SaltingReport>,
    /// The rows of each partition.
    pub partitions: Vec<PartitionReport>,
    /// The rows and bytes of each task, on a cluster.
    pub tasks: Vec<TaskReport>,
    /// The bytes written to disk.
    pub spilled_bytes: usize,
    /// The rows written to disk, each time that they were.
    pub spilled_rows: usize,
    /// The pairs of rows on which some part of the condition was evaluated.
    pub pairs_tested: usize,
    /// Whether partners were found by searching a bound, or through an index for each branch of an `OR`.
    pub searched: bool,
    /// Set if the join folded rows. `output_rows` then counts a folded row once.
    pub folded: Option<FoldReport>,
    /// Why a join that at least doubled its rows folded none.
    pub unfolded: Option<String>,
    /// Set if the order of this join and its neighbours is chosen at run time.
    pub order: Option<OrderReport>,
}

impl JoinReport {
    pub(crate) fn new(operator: &str, join_type: JoinType, condition: &Condition, planned: Strategy) -> Self {
        let equality = |(left, right): &(PhysicalExprRef, PhysicalExprRef)| {
            format!("{} = {}", fmt_sql(left.as_ref()), fmt_sql(right.as_ref()))
        };
        Self {
            operator: operator.to_owned(),
            join_type: join_type.to_string(),
            on: condition.key_pairs().iter().map(equality).collect(),
            filter: condition.filter.as_ref().map(|filter| fmt_sql(filter.expression().as_ref()).to_string()),
            compute_ms: 0.0,
            planned,
            planned_build: None,
            strategy: None,
            build: None,
            reason: String::new(),
            inputs: PerSide::default(),
            output_rows: None,
            salting: None,
            partitions: Vec::new(),
            tasks: Vec::new(),
            spilled_bytes: 0,
            spilled_rows: 0,
            pairs_tested: 0,
            searched: false,
            folded: None,
            unfolded: None,
            order: None,
        }
    }

    /// Adds what any operator's metrics tell.
    pub(crate) fn measure(&mut self, metrics: &MetricsSet) {
        self.output_rows = metrics.output_rows();
        self.spilled_bytes = metrics.spilled_bytes().unwrap_or(0);
        self.spilled_rows = metrics.spilled_rows().unwrap_or(0);
        self.compute_ms = metrics.elapsed_compute().unwrap_or(0) as f64 / 1e6;
    }

    /// The most input rows in one partition, or one task of a cluster, over the mean. 1 is even.
    pub fn balance(&self) -> Option<f64> {
        let tasks = most_over_mean(self.tasks.iter().map(|task| task.input.rows));
        tasks.or(most_over_mean(self.partitions.iter().map(|partition| partition.input_rows)))
    }

    /// The same for output rows.
    pub fn output_balance(&self) -> Option<f64> {
        let tasks = most_over_mean(self.tasks.iter().map(|task| task.output_rows));
        tasks.or(most_over_mean(self.partitions.iter().map(|partition| partition.output_rows)))
    }

    /// Output rows for each row of the larger input.
    pub fn fan_out(&self) -> Option<f64> {
        let larger = self.inputs.left.size?.rows.max(self.inputs.right.size?.rows);
        (larger > 0).then_some(self.output_rows? as f64 / larger as f64)
    }

    /// What about this join usually signals a mistake in the query or the data.
    pub fn warnings(&self) -> Vec<String> {
        const LARGE_CROSS_JOIN: u128 = 10_000_000;
        let rows = PerSide::from_fn(|side| self.inputs[side].size.map_or(0, |size| size.rows));
        let mut warnings = Vec::new();
        if self.strategy == Some(Strategy::NestedLoop)
            && !self.searched
            && rows.left as u128 * rows.right as u128 >= LARGE_CROSS_JOIN
        {
            warnings.push(format!(
                "a large cross join: each of {} rows meets each of {}; is an equality missing?",
                rows.left, rows.right
            ));
        } else if let Some(fan_out) = self.fan_out().filter(|fan_out| *fan_out >= 2.0 && !self.on.is_empty())
        {
            warnings.push(format!("the join multiplies its rows by {fan_out:.1}: keys repeat on both sides; is a key column missing?"));
        }
        let larger = if rows.left > rows.right { Side::Left } else { Side::Right };
        // Rows are meant to be dropped where the other side is filtered, or is itself a join.
        let is_lookup = self.join_type == "Inner"
            && self.filter.is_none()
            && self.inputs[larger.other()].table_rows == Some(rows[larger.other()]);
        if let Some(dropped) = self.inputs[larger].unmatched_share.filter(|share| *share >= 0.25 && is_lookup)
        {
            warnings.push(format!(
                "the inner join drops {:.0}% of the {larger} side's rows; was an outer join meant?",
                dropped * 100.0
            ));
        }
        warnings
    }
}

fn most_over_mean(counts: impl ExactSizeIterator<Item = usize> + Clone) -> Option<f64> {
    let (parts, total) = (counts.len(), counts.clone().sum::<usize>());
    (total > 0).then_some(counts.max()? as f64 * parts as f64 / total as f64)
}
