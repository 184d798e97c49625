//! Joins of three or more inputs, in whichever order is best.
//!
//! [`flatten`] turns a tree of joins into a [`JoinGraph`], which has no order. [`Facts`] says how large
//! its inputs are and how their keys match. [`best_order`] is a pure function of those two, and
//! [`Assembly`] makes a tree of joins from its answer.

mod assemble;
mod definition;
mod facts;
mod flatten;
mod links;
mod order;
mod sample;
mod search;

pub(crate) use assemble::{Assembly, Step};
#[cfg(feature = "proto")]
pub(crate) use definition::{Class, Node, Operand, Term};
pub(crate) use definition::{GraphFolding, JoinGraph, Role};
pub(crate) use facts::Facts;
pub(crate) use flatten::{Movable, flatten};
pub(crate) use links::Link;
pub(crate) use order::{InputSet, Order};
pub(crate) use sample::Sample;
pub(crate) use search::{best_order, cost_of};
