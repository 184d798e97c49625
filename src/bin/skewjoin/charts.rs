//! Drawing in a terminal.

const WIDTH: usize = 32;

/// A bar of up to [`WIDTH`] characters, padded to that width.
pub fn bar(value: f64, most: f64) -> String {
    const PARTS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = if value > 0.0 {
        ((value / most * (WIDTH * 8) as f64).round() as usize).clamp(1, WIDTH * 8)
    } else {
        0
    };
    format!("{:WIDTH$}", "█".repeat(eighths / 8) + PARTS[eighths % 8])
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// Cuts a long value short.
pub fn clip(text: &str, width: usize) -> String {
    match text.chars().count() > width {
        true => text.chars().take(width - 1).chain(['…']).collect(),
        false => text.to_owned(),
    }
}
