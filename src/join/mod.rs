//! What a join is: its inputs, type and condition, and the strategy that was planned for it.
//!
//! Nothing here runs a join. Every other part of the crate works from a [`JoinDefinition`].

mod columns;
mod condition;
mod definition;
mod emit;
mod parts;
mod safety;
mod stock;
mod strategy;
mod tables;

pub(crate) use columns::{Plan, column, columns_of, project, replace_columns, value_type};
#[cfg(feature = "proto")]
pub(crate) use condition::filter_schema;
pub(crate) use condition::{Condition, Key, Nulls, lower, side_of};
pub(crate) use definition::JoinDefinition;
pub(crate) use emit::{Emit, Keep};
pub(crate) use parts::{Bound, Parts};
pub(crate) use safety::{can_fail, can_move, has_expr};
pub(crate) use strategy::{Algorithm, Choice, Estimate, Hinted, Limit, PlannedStrategy, Planning};
pub(crate) use tables::{leaves, table_names, table_rows};
