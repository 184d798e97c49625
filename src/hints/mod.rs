//! Join hints, and the markers that carry them from a query to the physical plan.
//!
//! Markers travel in a filter that is always true, so any planner can plan them, and a session
//! without the extension simply drops them. The filter has one of two forms:
//!
//! - `'join_hints [...]' IS NOT NULL` holds hints as [text]. It is standard SQL, so it survives
//!   datafusion-proto and `plan_to_sql` with no help from us.
//! - `join_marker('...')` is a [function] that holds in memory what has no text, such as a sample.

mod declared;
mod function;
mod join_hint;
mod marker;
mod resolve;
mod text;

pub(crate) use declared::Declarations;
pub(crate) use function::marker_function;
pub use join_hint::{JoinHint, broadcast, hint};
pub(crate) use marker::{Marker, Message};
pub(crate) use resolve::{Resolved, Wish, resolve};
