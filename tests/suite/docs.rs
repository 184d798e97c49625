//! The SQL in docs/ runs, on the flights data, and gives the results shown. The Rust there is run
//! as doctests.

use std::path::Path;

use datafusion::prelude::*;

use crate::support::*;

/// The fenced blocks of a page, each with its language.
pub fn blocks(page: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    fenced.map(|(language, code)| (language.to_owned(), code.to_owned())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_examples_run_and_their_results_hold() {
    for page in ["docs/spark.md", "docs/hints.md", "docs/settings.md", "docs/recipes.md"] {
        let ctx = session("SET datafusion.execution.batch_size = 8192").await;
        for table in ["flights", "planes", "airlines", "airports", "weather"] {
            let file = format!("{}/testdata/nycflights13/{table}.parquet", env!("CARGO_MANIFEST_DIR"));
            ctx.register_parquet(table, file, ParquetReadOptions::default()).await.unwrap();
        }
        let mut checked = 0;
        for (_, code) in blocks(page).iter().filter(|(language, _)| language == "sql") {
            let mut last = None;
            // A comment that starts with `=>` gives the rows of the statement before it, and one
            // that starts with `runs as` its strategy.
            for piece in code.split_inclusive(['\n']).fold(vec![String::new()], join_lines) {
                if let Some(rows) = piece.trim().strip_prefix("-- => ") {
                    assert_eq!(Ran::ordered(last.as_ref().unwrap()).join(" / "), rows);
                    checked += 1;
                } else if let Some(strategy) = piece.trim().strip_prefix("-- runs as ") {
                    assert_eq!(Ran::join(last.as_ref().unwrap()).strategy.unwrap().to_string(), strategy);
                    checked += 1;
                } else if piece.trim_end().ends_with(';') {
                    last = Some(run(&ctx, &piece).await);
                }
            }
        }
        assert!(checked > 0, "{page}");
    }
}

/// Gathers lines into statements and comments.
fn join_lines(mut pieces: Vec<String>, line: &str) -> Vec<String> {
    pieces.last_mut().unwrap().push_str(line);
    if line.trim_end().ends_with(';') || line.starts_with("--") {
        pieces.push(String::new());
    }
    pieces
}
