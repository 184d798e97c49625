//! Random joins against a nested-loop oracle. `SKEWJOIN_CASES` sets how many, and `SKEWJOIN_SEED`
//! the first seed.

mod keys;
mod oracle;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::stats::Precision;
use datafusion::common::{JoinType, NullEquality, Result, ScalarValue};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::prelude::*;
use datafusion_skewjoin::prelude::*;
use datafusion_skewjoin::{JoinReport, Strategy, join_reports};
use rand::prelude::*;

use crate::join_pool::JoinPool;
use crate::source::Source;
use crate::support::{NO_BROADCAST, SORT_MERGE, knob, limited, run_frame, session_on, sorted};
use oracle::{Above, Row};

const JOIN_TYPES: [JoinType; 10] = {
    use JoinType::*;
    [Inner, Left, Right, Full, LeftSemi, RightSemi, LeftAnti, RightAnti, LeftMark, RightMark]
};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    Adaptive,
    BroadcastLeft,
    BroadcastRight,
    /// Hot keys are found at run time.
    Salted,
    /// Hot keys are declared, so the plan is salted from the start.
    Declared,
    Unsalted,
}

#[derive(Debug)]
struct Case {
    join_type: JoinType,
    kinds: Vec<usize>,
    null_safe: bool,
    residual: bool,
    mode: Mode,
    sort_merge: bool,
    /// The joins' memory, and whether the pool tells them.
    memory: Option<(usize, bool)>,
    batch_size: usize,
    partitions: usize,
    above: Above,
    tables: [Vec<Row>; 2],
}

impl Case {
    fn random(rng: &mut StdRng) -> Self {
        let width = *[1, 1, 1, 2, 3].choose(rng).unwrap();
        let kinds: Vec<usize> = (0..width).map(|_| rng.random_range(0..keys::KINDS)).collect();
        let range = *[2, 5, 30, keys::MAX_KEY].choose(rng).unwrap();
        let mut table = || {
            let rows = *[0, 1, 8, 40, 40, 90, 150].choose(rng).unwrap();
            let [hot, nulls] = [[0.0, 0.3, 0.8], [0.0, 0.1, 0.6]].map(|shares| *shares.choose(rng).unwrap());
            let (unique, hot_key) = (rng.random_bool(0.2), rng.random_range(0..2));
            let row = |id: i64| {
                let is_hot = !unique && rng.random_bool(hot);
                let mut part = |(i, kind): (usize, &usize)| {
                    let value = if unique && i == 0 {
                        id % keys::MAX_KEY
                    } else if is_hot {
                        hot_key
                    } else {
                        rng.random_range(0..if i == 0 { range } else { 2 })
                    };
                    (!rng.random_bool(nulls / width as f64)).then_some(if *kind == keys::BOOLEAN {
                        value % 2
                    } else {
                        value
                    })
                };
                let key = kinds.iter().enumerate().map(&mut part).collect();
                Row { id, key, v: rng.random_bool(0.9).then(|| rng.random_range(0..8)) }
            };
            (0..rows).map(row).collect()
        };
        let tables = [table(), table()];
        let batch_size = *[1, 2, 5, 16, 16, 8192].choose(rng).unwrap();
        let tells_limit = batch_size <= 5 && rng.random();
        let mut above = *Above::ALL.choose(rng).unwrap();
        // Windows and groups tell the two zeros apart, or not, by rules of their own.
        if kinds[0] == 11 && matches!(above, Above::Window | Above::GroupBy) {
            above = Above::Nothing;
        }
        use Mode::*;
        Self {
            join_type: *JOIN_TYPES.choose(rng).unwrap(),
            kinds,
            null_safe: rng.random_bool(0.25),
            residual: rng.random_bool(0.4),
            mode: *[Adaptive, Adaptive, BroadcastLeft, BroadcastRight, Salted, Salted, Declared, Unsalted]
                .choose(rng)
                .unwrap(),
            sort_merge: rng.random_bool(0.4),
            memory: rng
                .random_bool(0.3)
                .then(|| (rng.random_range(if tells_limit { 6000..20_000 } else { 0..8000 }), tells_limit)),
            batch_size,
            partitions: *[1, 2, 3, 4, 6, 16].choose(rng).unwrap(),
            above,
            tables,
        }
    }

    fn source(&self, rows: &[Row], rng: &mut StdRng) -> Source {
        let numbers = |value: fn(&Row) -> Option<i64>| {
            Arc::new(rows.iter().map(value).collect::<Int64Array>()) as ArrayRef
        };
        let text: ArrayRef = Arc::new(rows.iter().map(oracle::payload).collect::<StringArray>());
        let text_type = [DataType::Utf8, DataType::Utf8View].choose(rng).unwrap().clone();
        let mut columns = vec![
            ("id".to_owned(), numbers(|row| Some(row.id)), false),
            ("v".to_owned(), numbers(|row| row.v), true),
            ("text".to_owned(), arrow::compute::cast(&text, &text_type).unwrap(), true),
        ];
        for (i, kind) in self.kinds.iter().enumerate() {
            columns.push((
                format!("k{i}"),
                keys::column(*kind, &rows.iter().map(|row| row.key[i]).collect::<Vec<_>>()),
                true,
            ));
        }
        let batch = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
        let claims = [
            Precision::Absent,
            Precision::Exact(rows.len()),
            Precision::Inexact(3),
            Precision::Inexact(90_000_000),
        ];
        let batch_rows =
            if self.memory.is_some() { self.batch_size.min(7) } else { *[1, 7, 64].choose(rng).unwrap() };
        Source::new(&batch, batch_rows, rng.random_range(1..5)).claiming(*claims.choose(rng).unwrap())
    }

    fn outputs(&self) -> (bool, bool) {
        use JoinType::*;
        (
            !matches!(self.join_type, RightSemi | RightAnti | RightMark),
            !matches!(self.join_type, LeftSemi | LeftAnti | LeftMark),
        )
    }

    async fn joined(&self, ctx: &SessionContext, rng: &mut StdRng) -> Result<DataFrame> {
        let mut sides = [ctx.table("l").await?, ctx.table("r").await?];
        let names = |table: &str| (0..self.kinds.len()).map(|i| format!("{table}.k{i}")).collect::<Vec<_>>();
        let hinted = match self.mode {
            Mode::BroadcastLeft => Some((0, JoinHint::Broadcast)),
            Mode::BroadcastRight => Some((1, JoinHint::Broadcast)),
            Mode::Declared => {
                let value = |kind: &usize, key| ScalarValue::try_from_array(&keys::column(*kind, &[key]), 0);
                let keys = [Some(0), Some(1), None]
                    .map(|key| self.kinds.iter().map(|kind| value(kind, key)).collect());
                let columns = (0..self.kinds.len()).map(|i| format!("k{i}")).collect();
                Some((
                    rng.random_range(0..2),
                    JoinHint::Skew { columns, keys: keys.into_iter().collect::<Result<_>>()? },
                ))
            }
            _ => None,
        };
        if let Some((side, join_hint)) = hinted {
            sides[side] = hint(sides[side].clone(), join_hint)?;
        }
        let [left, right] = sides.map(DataFrame::into_unoptimized_plan);
        let residual = self.residual.then(|| (col("l.v") + lit(1i64)).lt(col("r.v")));
        let nulls =
            if self.null_safe { NullEquality::NullEqualsNull } else { NullEquality::NullEqualsNothing };
        let join = LogicalPlanBuilder::from(left).join_detailed(
            right,
            self.join_type,
            (names("l"), names("r")),
            residual,
            nulls,
        )?;
        let (left, right) = self.outputs();
        let either =
            |present: bool, name: &str| if present { col(name) } else { lit(ScalarValue::Int64(None)) };
        let columns = [
            either(left, "l.id").alias("lid"),
            either(right, "r.id").alias("rid"),
            either(matches!(self.join_type, JoinType::LeftMark | JoinType::RightMark), "mark").alias("mark"),
            either(left, "l.text").alias("ltext"),
            either(right, "r.text").alias("rtext"),
            col(if left { "l.k0" } else { "r.k0" }).alias("k"),
        ];
        Ok(DataFrame::new(ctx.state(), join.project(columns)?.build()?))
    }

    /// Checks the rows, and returns the report of the join.
    async fn check(&self, rng: &mut StdRng) -> Result<Option<JoinReport>> {
        let settings: [&str; 7] = [
            &format!("SET datafusion.execution.batch_size = {}", self.batch_size),
            &format!("SET datafusion.execution.target_partitions = {}", self.partitions),
            "SET skewjoin.skew_min_bytes = 0",
            if self.sort_merge { SORT_MERGE } else { "" },
            if matches!(self.mode, Mode::Salted | Mode::Unsalted) { NO_BROADCAST } else { "" },
            if self.mode == Mode::Unsalted { "SET skewjoin.skew_split = false" } else { "" },
            if rng.random_bool(0.1) { "SET skewjoin.diagnostics = true" } else { "" },
        ];
        let runtime = self
            .memory
            .map_or(RuntimeEnvBuilder::new(), |(limit, tells)| limited(JoinPool::new(limit, tells)));
        let ctx = session_on(runtime, &settings.join(";")).await;
        self.source(&self.tables[0], rng).register(&ctx, "l");
        self.source(&self.tables[1], rng).register(&ctx, "r");
        ctx.register_table("j", self.joined(&ctx, rng).await?.into_view())?;
        let keyed_left = self.outputs().0;
        let ran = run_frame(ctx.sql(&self.above.sql(if keyed_left { "l" } else { "r" })).await?).await?;

        let joined =
            oracle::join(&self.tables[0], &self.tables[1], self.join_type, self.null_safe, self.residual);
        let expected = self.above.apply(joined, keyed_left, &self.tables[usize::from(!keyed_left)]);
        let (actual, expected) = if self.above == Above::OrderBy {
            (ran.ordered(), expected)
        } else {
            (ran.rows(), sorted(expected))
        };
        if actual != expected {
            return datafusion::common::exec_err!(
                "{} rows, expected {}\n{}\n{actual:?}\n{expected:?}",
                actual.len(),
                expected.len(),
                ran.text()
            );
        }
        if self.above == Above::Nothing && ran.batches.iter().any(|batch| batch.num_rows() > self.batch_size)
        {
            return datafusion::common::exec_err!("a batch is too large\n{}", ran.text());
        }
        Ok(join_reports(&ran.plan)
            .pop()
            .filter(|report| report.strategy.is_some() && self.above != Above::Join))
    }

    /// Checks that the mode had its effect, and names the paths that were taken.
    fn paths(&self, report: &JoinReport) -> Vec<String> {
        let strategy = report.strategy.unwrap();
        let shuffled = matches!(strategy, Strategy::SortMerge | Strategy::ShuffledHash);
        assert_eq!(
            shuffled,
            matches!(self.mode, Mode::Salted | Mode::Declared | Mode::Unsalted),
            "{report:?}"
        );
        if let Some((limit, _)) = self.memory.filter(|_| !shuffled) {
            let outgrown = [&report.inputs.left, &report.inputs.right]
                .iter()
                .all(|input| input.size.unwrap().bytes > limit);
            assert!(!outgrown || strategy == Strategy::Partitioned && report.spilled_rows > 0, "{report:?}");
        }
        let mut paths = vec![format!("{strategy} {}", self.join_type)];
        paths.extend(report.build.map(|side| format!("{strategy} building {side}")));
        paths.extend((report.spilled_rows > 0).then(|| format!("{strategy} spilled")));
        if let Some(salting) = &report.salting {
            paths.extend((salting.salted_keys > 0).then(|| format!("{} {strategy} salted", report.operator)));
            paths.extend((salting.salted_keys > 0).then(|| format!("salted under {:?}", self.above)));
            paths.extend((salting.copied_rows > 0).then(|| format!("copied for {}", self.join_type)));
            paths.extend(salting.spreads_nulls.then(|| "NULLs spread".to_owned()));
        }
        paths
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn joins_agree_with_nested_loops() {
    const DEFAULT_CASES: u64 = 1200;
    let (first, cases) = (knob("SKEWJOIN_SEED", 0), knob("SKEWJOIN_CASES", DEFAULT_CASES));
    let mut taken = BTreeSet::new();
    let mut failures = Vec::new();
    for seed in first..first + cases {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut case = Case::random(&mut rng);
        match case.check(&mut rng).await {
            Ok(report) => taken.extend(report.iter().flat_map(|report| case.paths(report))),
            Err(error) => {
                case.tables = Default::default();
                failures.push(format!("seed {seed}: {case:?}\n{:.1500}", error.strip_backtrace()));
            }
        }
    }
    assert!(
        failures.is_empty(),
        "{} cases failed:\n{}",
        failures.len(),
        failures[..failures.len().min(8)].join("\n\n")
    );
    let strategies = ["broadcast", "partitioned", "sort_merge", "shuffled_hash"];
    let mut wanted: Vec<String> = strategies
        .iter()
        .flat_map(|strategy| JOIN_TYPES.map(|join_type| format!("{strategy} {join_type}")))
        .collect();
    wanted.extend(JOIN_TYPES.map(|join_type| format!("copied for {join_type}")));
    wanted.extend(["GroupBy", "Window", "OrderBy"].map(|above| format!("salted under {above}")));
    wanted.extend(["AdaptiveJoinExec", "ShuffleJoinExec"].iter().flat_map(|node| {
        ["sort_merge", "shuffled_hash"].map(|strategy| format!("{node} {strategy} salted"))
    }));
    wanted.extend(
        [
            "broadcast building left",
            "broadcast building right",
            "partitioned spilled",
            "shuffled_hash spilled",
            "NULLs spread",
        ]
        .map(str::to_owned),
    );
    wanted.retain(|path| !taken.contains(path));
    assert!(cases < DEFAULT_CASES || wanted.is_empty(), "paths never taken: {wanted:?}");
}
