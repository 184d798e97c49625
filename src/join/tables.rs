//! The tables that a plan reads.

use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};

use super::columns::Plan;

pub(crate) fn leaves(plan: &Plan) -> Vec<&Plan> {
    let children = plan.children();
    if children.is_empty() { vec![plan] } else { children.into_iter().flat_map(leaves).collect() }
}

/// The rows of all of them, if their statistics tell.
pub(crate) fn table_rows(plan: &Plan) -> Option<usize> {
    let rows = |leaf: &Plan| {
        StatisticsContext::new()
            .compute(leaf.as_ref(), &StatisticsArgs::new())
            .ok()?
            .num_rows
            .get_value()
            .copied()
    };
    leaves(plan).into_iter().try_fold(0usize, |total, leaf| Some(total.saturating_add(rows(leaf)?)))
}

/// A physical plan has no names of tables, so these are those of their files, or else of their folders.
pub(crate) fn table_names(plan: &Plan) -> Vec<String> {
    leaves(plan).into_iter().filter_map(table_name).collect()
}

fn table_name(leaf: &Plan) -> Option<String> {
    let scan = leaf.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref::<FileScanConfig>()?;
    let mut paths =
        scan.file_groups.iter().flat_map(|group| group.iter()).map(|file| &file.object_meta.location);
    let first = paths.next()?;
    let file = first.filename()?;
    let folders: Vec<_> = first.parts().rev().skip(1).map(|folder| folder.as_ref().to_owned()).collect();
    let is_part = file.starts_with("part-") || folders.first().is_some_and(|folder| folder.contains('='));
    match is_part || paths.any(|other| other != first) {
        true => folders.into_iter().find(|folder| !folder.contains('=')),
        false => file.split('.').next().map(str::to_owned),
    }
}
