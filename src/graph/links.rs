//! The keys that two inputs of a graph have in common.

use std::collections::BTreeMap;

use datafusion::common::Result;

use super::definition::{Class, JoinGraph, Operand, Role};
use super::order::InputSet;
use crate::join::Key;
use crate::side::{PerSide, Side};

/// Keys of one input that must equal keys of another. None of them can fail.
#[derive(Debug, Clone)]
pub(crate) struct Link {
    pub ends: PerSide<usize>,
    /// Each side in terms of its own input.
    pub keys: Vec<Key>,
    /// The class of each key.
    pub(super) classes: Vec<usize>,
    /// Whether the query says so itself, and not through a chain of equalities, where one end is attached.
    is_direct: bool,
}

impl Link {
    /// Whether rows of the other end that match no row of end `source` can be dropped before any join.
    pub fn may_filter(&self, source: Side, graph: &JoinGraph) -> bool {
        let (source, target) = self.ends.map(|input| graph.nodes[input].role).split(source);
        // Otherwise a row would come out unmatched, if only until a later join drops it.
        let is_harmless =
            matches!(target, Role::Inner | Role::Semi) || self.is_direct && source == Role::Inner;
        matches!(source, Role::Inner | Role::Semi) && is_harmless
    }
}

impl JoinGraph {
    pub fn links(&self) -> Result<Vec<Link>> {
        let mut links = BTreeMap::new();
        for (number, class) in self.classes.iter().enumerate() {
            let mut members = Vec::new();
            for member in self.linked_members(class).into_iter().filter(|member| !member.can_fail) {
                if let Some(input) = member.needs.only() {
                    let is_own = class.members.iter().any(|own| own.needs == InputSet::of(input));
                    members.push((input, self.lower(&member.expr, input)?, is_own));
                }
            }
            members.sort_by_key(|(input, ..)| *input);
            let pairs =
                members.iter().enumerate().flat_map(|(at, a)| members[at + 1..].iter().map(move |b| (a, b)));
            for (a, b) in pairs.filter(|(a, b)| class.owner.is_none_or(|owner| owner == a.0 || owner == b.0))
            {
                let (ends, keys, classes) = (PerSide::new(a.0, b.0), Vec::new(), Vec::new());
                let link = links.entry((a.0, b.0, class.owner)).or_insert(Link {
                    ends,
                    keys,
                    classes,
                    is_direct: true,
                });
                link.keys.push(Key { exprs: PerSide::new(a.1.clone(), b.1.clone()), nulls: class.nulls });
                link.classes.push(number);
                // An equality that is tested after a row was padded doesn't decide the padding.
                link.is_direct &= a.2 && b.2 && class.owner.is_some();
            }
        }
        Ok(links.into_values().collect())
    }

    /// An attached input's key also equals all that its partner is chained to.
    fn linked_members<'a>(&'a self, class: &'a Class) -> Vec<&'a Operand> {
        let Some(owner) = class.owner else { return class.members.iter().collect() };
        let columns = self.columns();
        let has_partner = |other: &&Class| {
            other.owner.is_none()
                && other.members.iter().any(|member| member.expr.eq(&class.members[0].expr))
                && !other.inputs().has(owner)
                && class.is_identity(&columns)
                && other.is_identity(&columns)
        };
        let partners =
            self.classes.iter().find(has_partner).map_or(&class.members[..1], |other| &other.members);
        partners.iter().chain(&class.members[1..]).collect()
    }
}
