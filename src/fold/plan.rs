//! What the planner asks of a join beneath an aggregate.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_plan::empty::EmptyExec;
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::weigher::Weigher;
use crate::join::{JoinDefinition, Plan};
use crate::kernel::JoinSpec;
use crate::side::{PerSide, Side};

/// What a folded row holds in one column, for the rows that it stands for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Merge {
    /// The value that they all have.
    Needed,
    /// Any one's value: all that counts is that they are all NULL, or none is.
    Any,
    Least,
    Greatest,
    /// Their sum. They are all NULL, or none is.
    Sum,
}

impl Merge {
    /// Whether a folded row's value can be one that none of its rows had, or not the first's.
    pub fn combines(self) -> bool {
        matches!(self, Merge::Least | Merge::Greatest | Merge::Sum)
    }
}

/// One column of a folding join's output.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Output {
    /// The input column; `None` for the mark.
    pub source: Option<(Side, usize)>,
    pub merge: Merge,
}

/// A join that may fold its inputs. It gives these columns in place of its projection.
#[derive(Debug, Clone)]
pub(crate) struct Folding {
    pub outputs: Vec<Output>,
    /// Whether an input comes from another such join, and so has its weights as its last column.
    pub weighted: PerSide<bool>,
    /// The outputs, each cast to the type that the aggregate takes, and then the weight.
    pub schema: SchemaRef,
}

/// The form of a join whose inputs are folded, or ready to be.
pub(crate) struct Wide {
    pub spec: Arc<JoinSpec>,
    pub folders: PerSide<Arc<Folder>>,
    pub weigher: Arc<Weigher>,
}

impl Folding {
    pub fn weight_field() -> Field {
        Field::new("weight", DataType::Int64, false)
    }

    /// Sets the projection of `join` for inputs that go into the kernel as they are.
    pub fn narrow(&self, join: &mut JoinDefinition) -> Weigher {
        Weigher::select(join, self)
    }

    /// The folder of one input, of which the join tests these columns; and for each output that comes
    /// from this input, its wide column.
    pub fn folder(&self, side: Side, input: SchemaRef, tested: &[usize]) -> (Folder, Vec<Option<usize>>) {
        let mut folder = Folder::new(Arc::clone(&input), self.weighted[side]);
        for column in tested {
            folder.carry(*column, Merge::Needed, input.field(*column).data_type());
        }
        let places = self.outputs.iter().zip(self.schema.fields()).map(|(output, field)| {
            let (_, column) = output.source.filter(|(owner, _)| *owner == side)?;
            Some(folder.carry(column, output.merge, field.data_type()))
        });
        let places = places.collect();
        (folder, places)
    }

    pub fn wide(&self, join: &JoinDefinition) -> Result<Wide> {
        let mut outputs = self.outputs.clone();
        let folders = PerSide::from_fn(|side| {
            let (folder, places) =
                self.folder(side, join.inputs[side].schema(), &join.condition.columns(side));
            for (output, place) in outputs.iter_mut().zip(places) {
                output.source = place.map(|column| (side, column)).or(output.source);
            }
            folder
        });
        let input = |side: Side| Arc::new(EmptyExec::new(Arc::clone(folders[side].schema()))) as Plan;
        let mut join = JoinDefinition { inputs: PerSide::from_fn(input), ..join.clone() };
        let weigher = Weigher::select(
            &mut join,
            &Self { outputs, weighted: PerSide::new(true, true), schema: Arc::clone(&self.schema) },
        );
        Ok(Wide {
            spec: Arc::new(JoinSpec::try_new(join)?),
            folders: folders.map(Arc::new),
            weigher: Arc::new(weigher),
        })
    }

    /// For each output column, the input column whose values it has, if a filter on it may go there.
    pub fn columns(&self, join: &JoinDefinition) -> Vec<Option<(Side, usize)>> {
        let outputs = self.outputs.iter().zip(self.schema.fields()).map(|(output, field)| {
            let is_uncast = |(side, index): &(Side, usize)| {
                join.inputs[*side].schema().field(*index).data_type() == field.data_type()
            };
            output
                .source
                .filter(|source| !matches!(output.merge, Merge::Any | Merge::Sum) && is_uncast(source))
        });
        outputs.chain([None]).collect()
    }

    /// Where the needed columns are in the projection that [`Self::narrow`] set. They come first.
    pub fn needed(&self, join: &JoinDefinition) -> Vec<usize> {
        let (columns, needed) =
            (join.columns(), self.outputs.iter().take_while(|output| output.merge == Merge::Needed));
        needed.filter_map(|output| columns.iter().position(|column| *column == output.source)).collect()
    }
}
