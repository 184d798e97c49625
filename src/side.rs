//! Naming the two inputs of a join.

use std::fmt;
use std::ops::{Index, IndexMut};

use datafusion::common::JoinSide;
use serde::{Deserialize, Serialize};

/// One of the two inputs of a join.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// The first input.
    Left,
    /// The second input.
    Right,
}

impl Side {
    /// Left, then right.
    pub const BOTH: [Side; 2] = [Side::Left, Side::Right];

    /// The opposite input.
    pub fn other(self) -> Side {
        match self {
            Side::Left => Side::Right,
            Side::Right => Side::Left,
        }
    }

    /// `None` for the mark column, which comes from neither input.
    pub(crate) fn of(side: JoinSide) -> Option<Side> {
        match side {
            JoinSide::Left => Some(Side::Left),
            JoinSide::Right => Some(Side::Right),
            JoinSide::None => None,
        }
    }
}

impl From<Side> for JoinSide {
    fn from(side: Side) -> Self {
        PerSide::new(JoinSide::Left, JoinSide::Right)[side]
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Side::Left => "left",
            Side::Right => "right",
        })
    }
}

/// A value for each input of a join, indexed by [`Side`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerSide<T> {
    /// The value for the left input.
    pub left: T,
    /// The value for the right input.
    pub right: T,
}

impl<T> PerSide<T> {
    /// Pairs two values.
    pub fn new(left: T, right: T) -> Self {
        Self { left, right }
    }

    /// Computes the value of each side.
    pub fn from_fn(mut value: impl FnMut(Side) -> T) -> Self {
        Self::new(value(Side::Left), value(Side::Right))
    }

    pub(crate) fn try_from_fn<E>(mut value: impl FnMut(Side) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self::new(value(Side::Left)?, value(Side::Right)?))
    }

    /// Gives `side` the value `own`, and the opposite side the value `other`.
    pub(crate) fn with(side: Side, own: T, other: T) -> Self {
        match side {
            Side::Left => Self::new(own, other),
            Side::Right => Self::new(other, own),
        }
    }

    /// The value of `side`, then that of the opposite side.
    pub(crate) fn split(self, side: Side) -> (T, T) {
        match side {
            Side::Left => (self.left, self.right),
            Side::Right => (self.right, self.left),
        }
    }

    pub(crate) fn map<U>(self, mut convert: impl FnMut(T) -> U) -> PerSide<U> {
        PerSide::new(convert(self.left), convert(self.right))
    }
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Left => &self.left,
            Side::Right => &self.right,
        }
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Left => &mut self.left,
            Side::Right => &mut self.right,
        }
    }
}
