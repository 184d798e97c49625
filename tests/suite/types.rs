//! Columns of unusual types and sizes.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, DictionaryArray, Int8Array, Int32Array, Int64Array, ListArray, MapArray,
    RecordBatch, RunArray, StringArray, StringViewArray, StructArray, UnionArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, UnionFields};
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion_skewjoin::Strategy;

use crate::source::Source;
use crate::support::*;

const ROWS: i32 = 6000;

fn numbers(rows: i32) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..rows.into()))
}

fn texts(rows: i32) -> impl Iterator<Item = String> {
    (0..rows).map(|row| format!("{row:0100}"))
}

fn field(name: &str, array: &ArrayRef) -> Arc<Field> {
    Arc::new(Field::new(name, array.data_type().clone(), false))
}

fn table(payload: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter([("k", numbers(payload.len() as i32)), ("payload", payload)]).unwrap()
}

fn encoded_columns() -> [ArrayRef; 4] {
    let cycle = |length: i32| Int8Array::from_iter_values((0..ROWS).map(|row| (row % length) as i8));
    let run_ends = Int32Array::from_iter_values((1..=ROWS / 3).map(|run| run * 3));
    let words: ArrayRef = Arc::new(StringArray::from_iter_values((0..ROWS).map(|row| format!("w{row}"))));
    let members = [Field::new("n", DataType::Int64, true), Field::new("w", DataType::Utf8, true)];
    let members = UnionFields::try_new([0, 1], members).unwrap();
    let union =
        UnionArray::try_new(members, cycle(2).values().clone(), None, vec![numbers(ROWS), words.clone()]);
    [
        Arc::new(RunArray::try_new(&run_ends, &words.slice(0, run_ends.len())).unwrap()),
        Arc::new(DictionaryArray::new(cycle(120), words.slice(0, 120))),
        Arc::new(DictionaryArray::new(cycle(2), Arc::new(BooleanArray::from(vec![false, true])))),
        Arc::new(union.unwrap()),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn encoded_columns_are_carried_and_padded_under_every_strategy() {
    for payload in encoded_columns() {
        let rows = table(payload);
        let matched = render(&[rows.slice(1000, 5000)]);
        for strategy in STRATEGIES {
            let ctx = session_for(strategy).await;
            Source::new(&rows, 100, 2).register(&ctx, "r");
            Source::keyed(7000, 2, |i| i + 1000).register(&ctx, "l");
            let join = "FROM l LEFT JOIN r ON l.k = r.k";
            let ran = run(&ctx, &format!("SELECT l.k, payload {join}")).await;
            assert_eq!(ran.join().strategy, Some(strategy));
            let (found, padded): (Vec<_>, Vec<_>) =
                ran.rows().into_iter().partition(|row| row.as_str() < "6");
            assert_eq!(found, matched, "{strategy}");
            assert!(padded.len() == 2000 && padded.iter().all(|row| row.contains("NULL")), "{strategy}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dictionary_of_booleans_is_salted() {
    let ctx = session(NO_BROADCAST).await;
    let [.., booleans, _] = encoded_columns();
    let rows = table(booleans);
    Source::new(&rows, 100, 2).register(&ctx, "l");
    Source::new(&rows.slice(0, 4), 100, 1).register(&ctx, "r");
    let ran = run(&ctx, "SELECT count(*), sum(r.k) FROM l JOIN r ON l.payload = r.payload").await;
    assert_eq!((ran.rows(), ran.join().salting.unwrap().salted_keys), (vec!["12000 18000".to_owned()], 2));
}

#[tokio::test]
async fn nested_and_shared_columns_are_sized_by_what_they_hold() {
    let strings: ArrayRef = Arc::new(StringArray::from_iter_values(texts(ROWS)));
    let views: ArrayRef = Arc::new(StringViewArray::from_iter_values(texts(ROWS)));
    let singles = || OffsetBuffer::from_lengths(vec![1; ROWS as usize]);
    let (keys, values) = (numbers(ROWS), strings.clone());
    let entries = StructArray::from(vec![(field("key", &keys), keys), (field("value", &values), values)]);
    let entry = Arc::new(Field::new("entries", entries.data_type().clone(), false));
    // Each holds 100 bytes of text a row.
    let columns: [ArrayRef; 5] = [
        Arc::new(ListArray::new(field("item", &strings), singles(), strings.clone(), None)),
        Arc::new(MapArray::new(entry, singles(), entries, None, false)),
        Arc::new(StructArray::from(vec![(field("text", &views), views.clone())])),
        Arc::new(DictionaryArray::new(Int32Array::from_iter_values(0..ROWS), strings)),
        views,
    ];
    for payload in columns {
        for batch_rows in [ROWS as usize, 50] {
            let ctx = session("").await;
            Source::new(&table(payload.clone()), batch_rows, 1).register(&ctx, "l");
            let sql = "SELECT /*+ BROADCAST(l) */ payload FROM l JOIN range(3) ON k = value";
            let join = run(&ctx, sql).await.join();
            let bytes_a_row = join.inputs[join.build.unwrap()].size.unwrap().bytes / ROWS as usize;
            assert!((108..160).contains(&bytes_a_row), "{bytes_a_row} for {}", payload.data_type());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_batch_of_very_wide_rows_may_be_larger_than_memory() {
    let ctx = session_on(limited(GreedyMemoryPool::new(4 << 20)), "").await;
    let wide = StringArray::from_iter_values((0..50).map(|_| "x".repeat(200_000)));
    Source::new(&table(Arc::new(wide)), 50, 1).register(&ctx, "wide");
    let sql =
        "SELECT /*+ BROADCAST(wide) */ sum(length(payload) + value) FROM wide JOIN range(9000) ON k = value";
    let ran = run(&ctx, sql).await;
    assert_eq!((ran.rows(), ran.join().strategy), (vec!["10001225".to_owned()], Some(Strategy::Partitioned)));
}
