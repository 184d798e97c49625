//! Dropping rows near their scan, by what a join above has learnt of its other side.

mod dynamic;
mod in_table;
mod inlets;
mod lenient;
mod sieve;

pub(crate) use dynamic::DynamicFilters;
pub(crate) use inlets::Inlets;
pub(crate) use lenient::Lenient;
pub(crate) use sieve::{MAX_PASSING, Sieve};
