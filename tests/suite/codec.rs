//! Plans survive datafusion-proto.

use arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::collect;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_skewjoin::{SkewJoinCodec, join_reports};

use crate::support::*;

#[tokio::test]
async fn every_node_survives_a_round_trip() {
    let ctx = session(TABLES).await;
    for (hint, node) in [
        ("BROADCAST(dims)", "BroadcastHashJoinExec"),
        ("MERGE(dims)", "AdaptiveJoinExec"),
        ("SKEW('f', 'k', ('x7'))", "ReplicateExec"),
    ] {
        let sql = format!(
            "SELECT /*+ {hint} */ count(*), sum(v) FROM (SELECT 'x' || k AS k, v FROM facts) f LEFT JOIN dims ON f.k = 'x' || dims.k AND v > dims.k % 50"
        );
        let original = run(&ctx, &sql).await;
        assert_contains(&original.text(), node);
        let bytes =
            physical_plan_to_bytes_with_extension_codec(plan(&ctx, &sql).await, &SkewJoinCodec).unwrap();
        let plan =
            physical_plan_from_bytes_with_extension_codec(&bytes, &ctx.task_ctx(), &SkewJoinCodec).unwrap();
        assert_eq!(render(&collect(plan.clone(), ctx.task_ctx()).await.unwrap()), original.rows());
        assert_eq!(
            (join_reports(&plan)[0].strategy, plan.name()),
            (original.join().strategy, "HintNotesExec")
        );
    }
}

#[tokio::test]
async fn another_version_is_a_clear_error() {
    let ctx = session(TABLES).await;
    let plan = plan(&ctx, "SELECT count(*) FROM tiny a JOIN tiny b ON a.k = b.k").await;
    let mut bytes = physical_plan_to_bytes_with_extension_codec(plan, &SkewJoinCodec).unwrap().to_vec();
    let tag = b"datafusion-skewjoin ";
    let version = bytes.windows(tag.len()).position(|window| window == tag).unwrap() + tag.len();
    bytes[version] = b'X';
    let error =
        physical_plan_from_bytes_with_extension_codec(&bytes, &ctx.task_ctx(), &SkewJoinCodec).unwrap_err();
    assert_contains(&error.to_string(), "run the same version on both ends");
}

#[tokio::test]
async fn a_graph_survives_a_round_trip() {
    let ctx = session(TABLES).await;
    let sql = "SELECT t.name, count(*), sum(v) FROM facts f JOIN dims d ON f.k = d.k AND v > d.k % 50
               LEFT JOIN tiny t ON t.k = v GROUP BY 1";
    let bytes = physical_plan_to_bytes_with_extension_codec(plan(&ctx, sql).await, &SkewJoinCodec).unwrap();
    let plan =
        physical_plan_from_bytes_with_extension_codec(&bytes, &ctx.task_ctx(), &SkewJoinCodec).unwrap();
    assert_eq!(
        sorted(render(&collect(plan.clone(), ctx.task_ctx()).await.unwrap())),
        run(&ctx, sql).await.rows()
    );
    assert!(join_reports(&plan).iter().all(|join| join.order.is_some() && join.strategy.is_some()));
}

#[tokio::test]
async fn a_users_function_in_a_condition_survives_a_round_trip() {
    let ctx = session(TABLES).await;
    let first = std::sync::Arc::new(|arguments: &[ColumnarValue]| Ok(arguments[0].clone()));
    ctx.register_udf(create_udf(
        "first",
        vec![DataType::Int64; 2],
        DataType::Int64,
        Volatility::Immutable,
        first,
    ));
    let sql = "SELECT count(*) FROM facts f JOIN dims d ON f.k = d.k AND first(v, d.k) = 0";
    let bytes = physical_plan_to_bytes_with_extension_codec(plan(&ctx, sql).await, &SkewJoinCodec).unwrap();
    let plan =
        physical_plan_from_bytes_with_extension_codec(&bytes, &ctx.task_ctx(), &SkewJoinCodec).unwrap();
    assert_eq!(render(&collect(plan.clone(), ctx.task_ctx()).await.unwrap()), ["200"]);
    assert_contains(join_reports(&plan)[0].filter.as_ref().unwrap(), "first(");
}
