//! Dealing the rows of a hot key over its lines.

/// A line gets at most one part in so many more than its share.
const PRECISION: usize = 32;

/// No line gets more rows in one turn, so that all partitions keep working.
const MAX_TURN_ROWS: usize = 1 << 16;

/// Gives each line a turn of some rows. Turns grow with the rows dealt, so a large key sends whole
/// batches one way, which a shuffle passes on without copying them again.
///
/// It starts at the first line, so that line has rows whenever any line has.
pub(super) struct Dealer {
    /// The salt of each line.
    lines: Vec<u32>,
    turns: usize,
    dealt: usize,
    /// The salt of this turn, and the rows that are still to get it.
    salt: u32,
    left: usize,
}

impl Dealer {
    pub fn new(lines: Vec<u32>) -> Self {
        Self { lines, turns: 0, dealt: 0, salt: 0, left: 0 }
    }

    /// The salt of the next rows, and how many of the `wanted` get it.
    #[inline]
    pub fn deal(&mut self, wanted: usize) -> (u32, usize) {
        if self.left == 0 {
            self.salt = self.lines[self.turns % self.lines.len()];
            self.left = (self.dealt / (self.lines.len() * PRECISION)).clamp(1, MAX_TURN_ROWS);
            (self.turns, self.dealt) = (self.turns + 1, self.dealt + self.left);
        }
        let rows = wanted.min(self.left);
        self.left -= rows;
        (self.salt, rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_even_while_turns_grow() {
        for lines in [1, 2, 7, 64] {
            let (mut dealer, mut rows) = (Dealer::new((0..lines).collect()), vec![0; lines as usize]);
            assert_eq!(dealer.deal(0).0, 0);
            let (mut all, mut longest) = (0, 0);
            while all < 50_000_000 {
                let (salt, count) = dealer.deal(8192);
                rows[salt as usize] += count;
                (all, longest) = (all + count, longest.max(count));
                assert!(rows[salt as usize] as f64 <= all as f64 / f64::from(lines) * 1.04 + 2.0);
            }
            assert_eq!(longest, 8192);
        }
    }
}
