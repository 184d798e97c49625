//! Doing the work for a batch's one dominant value only once.

use super::bits::{other_than, positions};
use super::gather::gather_values;

const SAMPLES: usize = 32;

/// The same as `map(inputs)`, for a `map` that treats each input on its own. If most inputs are
/// equal, it sees just one of those.
pub(super) fn once_if_hot<I: Copy + PartialEq, O: Copy>(
    inputs: &[I],
    map: impl Fn(&[I]) -> Vec<O>,
) -> Vec<O> {
    let Some(hot) = dominant(inputs) else { return map(inputs) };
    let others = positions(&other_than(hot, inputs));
    let mut outputs = vec![map(&[hot])[0]; inputs.len()];
    for (position, output) in others.iter().zip(map(&gather_values(inputs, &others))) {
        outputs[*position as usize] = output;
    }
    outputs
}

/// The value of over two thirds of a few samples, by Boyer and Moore's vote.
fn dominant<I: Copy + PartialEq>(inputs: &[I]) -> Option<I> {
    let step = Some(inputs.len() / SAMPLES).filter(|step| *step >= 4)?;
    // An odd step doesn't fall in with the periods that data tends to have.
    let samples = || inputs.iter().step_by((step - 1) | 1).take(SAMPLES);
    let (leader, _) = samples().fold((inputs[0], 0), |(leader, lead), input| match lead {
        0 => (*input, 1),
        _ => (leader, if *input == leader { lead + 1 } else { lead - 1 }),
    });
    (samples().filter(|input| **input == leader).count() * 3 > SAMPLES * 2).then_some(leader)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_dominant_input_is_mapped_once_and_no_output_changes() {
        for (len, every, mapped) in
            [(1000, 10, 101), (1001, 5000, 2), (1000, 2, 1000), (100, 10, 100), (0, 1, 0)]
        {
            let inputs: Vec<u64> = (0..len).map(|i| if i % every == 0 { 100 + i } else { 7 }).collect();
            let seen = Cell::new(0);
            let triple = |inputs: &[u64]| {
                seen.set(seen.get() + inputs.len());
                inputs.iter().map(|input| input * 3).collect()
            };
            let outputs: Vec<u64> = once_if_hot(&inputs, triple);
            assert_eq!(seen.get(), mapped);
            assert_eq!(outputs, triple(&inputs));
        }
    }
}
