//! The forms that a query is drawn from, and how often each is drawn.

use std::fmt::Debug;

use super::query::JoinType;

pub trait Form: Debug + Copy + 'static {
    const WEIGHTS: &[(Self, u32)];

    fn name(self) -> String {
        format!("{}::{self:?}", std::any::type_name::<Self>().rsplit("::").next().unwrap())
    }
}

/// Declares enums of forms, and `all`, so that no form can be added without being required.
macro_rules! forms {
    ($($(#[$doc:meta])* $name:ident { $($form:ident: $weight:literal),+ })+) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Clone, Copy, PartialEq)]
            pub enum $name { $($form),+ }

            impl Form for $name {
                const WEIGHTS: &[(Self, u32)] = &[$((Self::$form, $weight)),+];
            }
        )+

        /// The name of every form.
        pub fn all() -> Vec<String> {
            let mut names: Vec<_> = JoinType::WEIGHTS.iter().map(|(form, _)| form.name()).collect();
            $(names.extend([$($name::$form.name()),+]);)+
            names
        }
    };
}

impl Form for JoinType {
    const WEIGHTS: &[(Self, u32)] = {
        use JoinType::*;
        &[
            (Inner, 6),
            (Left, 5),
            (Right, 3),
            (Full, 4),
            (LeftSemi, 2),
            (RightSemi, 1),
            (LeftAnti, 2),
            (RightAnti, 1),
            (Cross, 2),
        ]
    };
}

forms! {
    /// The equalities of a join.
    Keys { None: 5, One: 10, Two: 3, EitherOfTwo: 2, InList: 1 }
    /// One equality.
    Equality { Plain: 3, NullSafe: 1 }
    /// How an integer is written, as a key or elsewhere.
    Operand { Column: 12, Cast: 2, Plus: 1, Modulo: 1, Coalesce: 1 }
    /// A further term of a join's condition.
    Term { Range: 8, Residual: 2, LeftOnly: 2, RightOnly: 2, NoColumns: 1 }
    /// A condition that can be searched.
    Range { Bound: 3, NotEqual: 2, Band: 2, Point: 2, Overlap: 2, OpenByOr: 2, OpenByCoalesce: 2 }
    /// How a chain of joins names its keys.
    Chain { Using: 2, UsingUnderStar: 1, Natural: 1, NaturalUnderStar: 1 }
    /// The join type of a link in such a chain.
    Link { Inner: 1, Left: 1, Right: 1, Full: 2 }
    /// What is asked of a subquery.
    Test { Exists: 2, NotExists: 2, In: 2, NotIn: 3, PairIn: 1, PairNotIn: 2, InAggregate: 1, NotInAggregate: 1, Scalar: 1 }
    /// How a subquery depends on the outer row.
    Correlation { None: 4, Equality: 3, Inequality: 2, Both: 2 }
    /// Where the test of a subquery stands.
    Place { Where: 6, UnderOr: 3, UnderNot: 2, UnderCase: 2, UnderIsNull: 2, SelectList: 4 }
    /// What a `SELECT` does with its rows.
    Shape { Plain: 10, Grouped: 4, Total: 1, Distinct: 2, Window: 2 }
    /// What follows a `SELECT`.
    Ending { Nothing: 10, Union: 1, UnionAll: 2, Order: 2, OrderAndLimit: 3 }
    /// A hint on one relation.
    Hint { Broadcast: 2, Merge: 2, ShuffleHash: 2, NestedLoop: 1, NoBroadcast: 1, Skew: 1, SkewWithKeys: 2 }
}
