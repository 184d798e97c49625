//! Choosing an order: a pure function of a graph and the facts about it.

use std::collections::HashMap;

use super::definition::{JoinGraph, Role};
use super::facts::Facts;
use super::order::{InputSet, Order};
use crate::fold::Merge;

/// All orders of this many parts are tried. Larger graphs are first joined greedily down to it.
const MAX_PARTS: usize = 9;
/// A table of more rows doesn't stay in cache.
const CACHED_ROWS: f64 = 100_000.0;

/// The order that is expected to cost least, and that cost.
pub(crate) fn best_order(graph: &JoinGraph, facts: &Facts) -> (Order, f64) {
    let model = Model::new(graph, facts);
    let mut parts: Vec<Part> = (0..graph.inputs.len()).map(|input| model.input(input)).collect();
    let mut tried = HashMap::new();
    loop {
        if let Some(best) = (parts.len() <= MAX_PARTS).then(|| model.exhaustively(&parts)).flatten() {
            return (best.order, best.cost);
        }
        // Joins with a condition first, and among them those that add no rows.
        let mut rank = |(a, b): (usize, usize)| {
            let (first, second) = (&parts[a], &parts[b]);
            let rank = tried.entry((first.order.inputs, second.order.inputs)).or_insert_with(|| {
                let join = model.join(first, second)?;
                let growth = join.emitted / first.order.rows.max(second.order.rows);
                Some((!join.is_connected, growth.max(1.5), join.cost))
            });
            Some(((*rank)?, a, b))
        };
        let pairs = (0..parts.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let ranked = pairs.filter_map(&mut rank);
        let (_, a, b) = ranked
            .min_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal))
            .expect("an attached input is anchored to inputs that come before it");
        let first = parts.swap_remove(a);
        parts[b] = model.joined(&first, &parts[b]).expect("this pair was just ranked");
    }
}

/// What [`best_order`] would expect this order to cost.
pub(crate) fn cost_of(order: &Order, graph: &JoinGraph, facts: &Facts) -> f64 {
    fn part(order: &Order, model: &Model) -> Option<Part> {
        match order.parts.as_deref() {
            Some([first, second]) => model.joined(&part(first, model)?, &part(second, model)?),
            None => order.inputs.only().map(|input| model.input(input)),
        }
    }
    part(order, &Model::new(graph, facts)).map_or(f64::MAX, |part| part.cost)
}

/// Some inputs in an order.
#[derive(Clone)]
struct Part {
    order: Order,
    /// The rows of their join if nothing were folded.
    rows: f64,
    /// About the rows handled so far.
    cost: f64,
}

/// What is expected of one join.
struct Outcome {
    rows: f64,
    emitted: f64,
    cost: f64,
    is_connected: bool,
}

struct Model<'a> {
    graph: &'a JoinGraph,
    facts: &'a Facts,
    anchors: Vec<InputSet>,
    /// The inputs of each class.
    classes: Vec<InputSet>,
    /// For each input, its links to later ones.
    links: Vec<Vec<usize>>,
    /// For each input, the machine words of the columns that it gives to the output.
    widths: Vec<f64>,
    /// The inputs with an output column that keeps rows from being folded.
    unfoldable: InputSet,
}

impl<'a> Model<'a> {
    fn new(graph: &'a JoinGraph, facts: &'a Facts) -> Self {
        let (count, sources) = (graph.inputs.len(), graph.sources());
        let (mut links, mut widths, mut unfoldable) =
            (vec![Vec::new(); count], vec![0.0; count], InputSet::default());
        facts.links.iter().enumerate().for_each(|(number, (link, _))| links[link.ends.left].push(number));
        for (output, column) in graph.output.iter().enumerate() {
            let (input, _) = sources[*column];
            widths[input] +=
                graph.schema.field(output).data_type().primitive_width().unwrap_or(24) as f64 / 8.0;
            if graph.folding.as_ref().is_some_and(|folding| folding.merges[output] == Merge::Needed) {
                unfoldable = unfoldable | InputSet::of(input);
            }
        }
        let anchors = (0..count).map(|input| graph.anchor(input)).collect();
        let classes = graph.classes.iter().map(|class| class.inputs()).collect();
        Self { graph, facts, anchors, classes, links, widths, unfoldable }
    }

    fn input(&self, input: usize) -> Part {
        Part { order: Order::input(input, self.facts.rows[input]), rows: self.facts.rows[input], cost: 0.0 }
    }

    /// The best order of the parts in which every join has a condition, if there is one.
    fn exhaustively(&self, parts: &[Part]) -> Option<Part> {
        let mut best: Vec<Option<Part>> = vec![None; 1 << parts.len()];
        parts.iter().enumerate().for_each(|(at, part)| best[1 << at] = Some(part.clone()));
        for set in (1..best.len()).filter(|set| !set.is_power_of_two()) {
            let subsets =
                std::iter::successors(Some((set - 1) & set), |subset| Some(subset.wrapping_sub(1) & set));
            let joins = subsets.take_while(|subset| *subset > set ^ subset).filter_map(|subset| {
                let (a, b) = (best[subset].as_ref()?, best[set ^ subset].as_ref()?);
                let join = self.join(a, b).filter(|join| join.is_connected)?;
                Some((a.cost + b.cost + join.cost, a, b))
            });
            best[set] = joins.min_by(|a, b| a.0.total_cmp(&b.0)).and_then(|(_, a, b)| self.joined(a, b));
        }
        best.pop()?
    }

    /// The role in which a part is joined: an attached input is inner once it has been attached.
    fn role(&self, part: &Part) -> Role {
        part.order.inputs.only().map_or(Role::Inner, |input| self.graph.nodes[input].role)
    }

    fn attached_last<'p>(&self, a: &'p Part, b: &'p Part) -> (&'p Part, &'p Part) {
        if self.role(a) == Role::Inner { (a, b) } else { (b, a) }
    }

    fn joined(&self, a: &Part, b: &Part) -> Option<Part> {
        let (join, (a, b)) = (self.join(a, b)?, self.attached_last(a, b));
        let order = Order::join(a.order.clone(), b.order.clone(), join.emitted);
        Some(Part { order, rows: join.rows, cost: a.cost + b.cost + join.cost })
    }

    /// `None` if the two can't be joined yet.
    fn join(&self, a: &Part, b: &Part) -> Option<Outcome> {
        let (a, b) = self.attached_last(a, b);
        let (first, second, role) = (a.order.inputs, b.order.inputs, self.role(b));
        let owner = second.only().filter(|_| role != Role::Inner);
        if self.role(a) != Role::Inner || owner.is_some_and(|input| !self.anchors[input].is_within(first)) {
            return None;
        }
        let keys = self.matching_share(a, b, owner);
        let spans =
            |needs: InputSet| needs.is_within(first | second) && needs.meets(first) && needs.meets(second);
        let share = |owner: Option<usize>| {
            let terms = self.graph.terms.iter().zip(&self.facts.terms);
            let terms = terms.filter(|(term, _)| term.owner == owner && spans(term.test.needs));
            terms.map(|(_, share)| *share).reduce(|a, b| a * b)
        };
        let terms = share(owner);
        let partners = b.rows * keys.unwrap_or(1.0) * terms.unwrap_or(1.0);
        let kept = match role {
            Role::Inner => partners,
            Role::Semi => partners.min(1.0),
            Role::Anti => (1.0 - partners).max(0.25),
            Role::Optional => partners.max(1.0) * share(None).unwrap_or(1.0),
        };
        let rows = (a.rows * kept).clamp(1.0, 1e100);

        let unfolded =
            rows * (a.order.rows / a.rows) * if role == Role::Inner { b.order.rows / b.rows } else { 1.0 };
        let bounds = [(a, b), (b, a)]
            .into_iter()
            .filter(|(own, other)| self.folds_to_its_key(other.order.inputs, own.order.inputs));
        let emitted = bounds.fold(unfolded, |emitted, (own, _)| emitted.min(own.order.rows)).max(1.0);

        let (built, probed) =
            if a.order.rows < b.order.rows { (&a.order, &b.order) } else { (&b.order, &a.order) };
        let width = |inputs: InputSet| inputs.iter().map(|input| self.widths[input]).sum::<f64>();
        let per_probe = if built.rows > CACHED_ROWS { 2.0 } else { 1.0 };
        // Many terms are searched rather than tested.
        let tested = terms.map_or(0.0, |_| built.rows * probed.rows * keys.unwrap_or(1.0) / 8.0);
        let cost = built.rows * (5.0 + width(built.inputs))
            + probed.rows * per_probe
            + tested
            + emitted * (1.0 + width(first | second) / 4.0);
        Some(Outcome { rows, emitted, cost, is_connected: keys.or(terms).is_some() || owner.is_some() })
    }

    /// The share of pairs whose keys match; `None` if the join has no key.
    fn matching_share(&self, a: &Part, b: &Part, owner: Option<usize>) -> Option<f64> {
        let (first, second) = (a.order.inputs, b.order.inputs);
        let classes = self.graph.classes.iter().zip(&self.classes);
        classes
            .filter(|(class, inputs)| class.owner == owner && inputs.meets(first) && inputs.meets(second))
            .find(|(class, _)| class.member_within(first).and(class.member_within(second)).is_some())?;
        let across = |from: InputSet, to: InputSet| {
            let links =
                from.iter().flat_map(|input| &self.links[input]).map(|number| &self.facts.links[*number]);
            links.filter(move |(link, _)| {
                to.has(link.ends.right) && self.graph.classes[link.classes[0]].owner == owner
            })
        };
        // Each class counts once: by the link with the most keys, and then by the one with the most pairs.
        let (mut share, mut counted) = (None, Vec::<usize>::new());
        while let Some((link, own)) = across(first, second)
            .chain(across(second, first))
            .filter(|(link, _)| !link.classes.iter().any(|class| counted.contains(class)))
            .max_by(|a, b| a.0.classes.len().cmp(&b.0.classes.len()).then(a.1.total_cmp(&b.1)))
        {
            share = Some(share.unwrap_or(1.0) * own);
            counted.extend(&link.classes);
        }
        share.or(Some(1.0 / a.rows.min(b.rows)))
    }

    /// Whether `own` folds to one row for each key on which it meets `other`.
    fn folds_to_its_key(&self, own: InputSet, other: InputSet) -> bool {
        let leaves = |inputs: InputSet| inputs.meets(own) && !inputs.is_within(own);
        self.graph.folding.is_some()
            && !own.meets(self.unfoldable)
            && self.classes.iter().all(|inputs| !leaves(*inputs) || inputs.meets(other))
            && !self.graph.terms.iter().any(|term| leaves(term.test.needs))
    }
}
