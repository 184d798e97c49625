//! Sets of a graph's inputs, and orders in which to join them.

use std::ops::{BitAnd, BitOr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Some inputs of a graph, by number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InputSet(u128);

impl InputSet {
    /// The most inputs that one graph can have.
    pub const MAX_INPUTS: usize = 128;

    pub fn of(input: usize) -> Self {
        Self(1 << input)
    }

    pub fn without(self, input: usize) -> Self {
        Self(self.0 & !(1 << input))
    }

    pub fn has(self, input: usize) -> bool {
        self.meets(Self::of(input))
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_within(self, other: Self) -> bool {
        self & other == self
    }

    /// The input, if there is just one.
    pub fn only(self) -> Option<usize> {
        self.0.is_power_of_two().then_some(self.0.trailing_zeros() as usize)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let rests = std::iter::successors(Some(self.0), |rest| Some(rest & rest.wrapping_sub(1)));
        rests.take_while(|rest| *rest != 0).map(|rest| rest.trailing_zeros() as usize)
    }
}

impl BitOr for InputSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for InputSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl FromIterator<InputSet> for InputSet {
    fn from_iter<I: IntoIterator<Item = InputSet>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), BitOr::bitor)
    }
}

/// One input, or a join of two orders.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    pub inputs: InputSet,
    /// An attached input is always the second.
    pub parts: Option<Arc<[Order; 2]>>,
    /// The rows that it is expected to give, with a folded row counted once.
    pub rows: f64,
}

impl Order {
    pub fn input(input: usize, rows: f64) -> Self {
        Self { inputs: InputSet::of(input), parts: None, rows }
    }

    pub fn join(first: Order, second: Order, rows: f64) -> Self {
        Self { inputs: first.inputs | second.inputs, parts: Some(Arc::new([first, second])), rows }
    }

    /// Whether both join the same sets of inputs, on whichever side.
    pub fn is_like(&self, other: &Order) -> bool {
        match (self.parts.as_deref(), other.parts.as_deref()) {
            (Some([a, b]), Some([c, d])) => {
                let (c, d) = if a.inputs == c.inputs { (c, d) } else { (d, c) };
                self.inputs == other.inputs && a.is_like(c) && b.is_like(d)
            }
            _ => self.inputs == other.inputs,
        }
    }

    /// Such as `(nation JOIN region) JOIN supplier`.
    pub fn describe(&self, names: &[String]) -> String {
        let nested = |part: &Order| match part.parts {
            Some(_) => format!("({})", part.describe(names)),
            None => part.describe(names),
        };
        match self.parts.as_deref() {
            Some([first, second]) => format!("{} JOIN {}", nested(first), nested(second)),
            None => self.inputs.iter().map(|input| names[input].as_str()).collect(),
        }
    }
}
