//! Which rows each type of join emits.

use datafusion::common::JoinType;

use crate::side::{PerSide, Side};

/// Which rows of one side a join emits on their own, once their matches are known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Matched,
    Unmatched,
    /// All of them, with a column that says which matched.
    Marked,
    /// None, but count the matched ones.
    Counted,
}

/// A join type taken apart.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Emit {
    /// Whether each matching pair is a row.
    pub pairs: bool,
    pub keep: PerSide<Option<Keep>>,
}

impl Emit {
    pub fn of(join_type: JoinType) -> Self {
        use Keep::*;
        let (pairs, left, right) = match join_type {
            JoinType::Inner => (true, None, None),
            JoinType::Left => (true, Some(Unmatched), None),
            JoinType::Right => (true, None, Some(Unmatched)),
            JoinType::Full => (true, Some(Unmatched), Some(Unmatched)),
            JoinType::LeftSemi => (false, Some(Matched), None),
            JoinType::RightSemi => (false, None, Some(Matched)),
            JoinType::LeftAnti => (false, Some(Unmatched), None),
            JoinType::RightAnti => (false, None, Some(Unmatched)),
            JoinType::LeftMark => (false, Some(Marked), None),
            JoinType::RightMark => (false, None, Some(Marked)),
        };
        Self { pairs, keep: PerSide::new(left, right) }
    }

    /// The same rows, and a count of each side's matched rows besides.
    pub fn counting(self) -> Self {
        Self { keep: self.keep.map(|keep| keep.or(Some(Keep::Counted))), ..self }
    }

    /// Whether rows of `side` reach the output even if they match nothing.
    pub fn preserves(&self, side: Side) -> bool {
        matches!(self.keep[side], Some(Keep::Unmatched | Keep::Marked))
    }

    /// Whether the columns of `side` are NULL in rows that the other side gives on its own.
    pub fn pads(&self, side: Side) -> bool {
        self.pairs && self.preserves(side.other())
    }

    /// Whether the columns of `side` are part of the output.
    pub fn outputs(&self, side: Side) -> bool {
        self.pairs || self.keep[side].is_some_and(|keep| keep != Keep::Counted)
    }
}
