//! Draws the same bursty traffic through five algorithms, from the real limiters.
//!
//! `cargo run --example plot_algorithms -- docs/algorithms.svg`

use std::task::{Context, Waker};
use std::time::Duration;

use plotters::prelude::*;
use tower_weir::*;

const SECONDS: u64 = 50;
const QUOTA: Quota = Quota::new(20, Duration::from_secs(10));

/// How many requests arrive in this tenth of a second.
fn arrivals(tick: u64) -> usize {
    match tick {
        80..120 => 2,
        250..400 => usize::from(tick.is_multiple_of(3)),
        _ => usize::from(tick.is_multiple_of(20)),
    }
}

/// How many pass in each second.
fn passing(quota: Quota) -> Result<Vec<u32>, BoxError> {
    let clock = ManualClock::new();
    let limiter = RateLimiter::builder(quota).clock(clock.clone()).build()?;
    let (mut passed, mut waiting) = (vec![0; SECONDS as usize], Vec::new());
    for tick in 0..10 * SECONDS {
        waiting.extend((0..arrivals(tick)).map(|_| Box::pin(limiter.wait(&()))));
        waiting.retain_mut(|request| {
            let answer = request.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            answer
                .map(|answer| passed[tick as usize / 10] += u32::from(answer.is_ok()))
                .is_pending()
        });
        clock.advance(Duration::from_millis(100));
    }
    Ok(passed)
}

fn main() -> Result<(), BoxError> {
    let path = std::env::args().nth(1).ok_or("give the SVG file to write")?;
    let refusing = |algorithm| QUOTA.algorithm(algorithm).max_wait(Duration::from_nanos(1));
    let panels = [
        ("Token bucket", refusing(Algorithm::TokenBucket)),
        ("Leaky bucket, waiting up to 5 s", QUOTA.paced(Duration::from_secs(5))),
        ("Fixed window", refusing(Algorithm::FixedWindow)),
        ("Sliding log", refusing(Algorithm::SlidingLog)),
        ("Sliding window", refusing(Algorithm::SlidingWindow)),
    ];
    let offered = passing(Quota::unlimited())?;
    let page = SVGBackend::new(&path, (720, 700)).into_drawing_area();
    page.fill(&WHITE)?;
    let page = page.titled(
        "20 in 10 s: requests offered (grey) and passed (blue) each second",
        ("sans-serif", 19),
    )?;
    for (area, (name, quota)) in page.split_evenly((panels.len(), 1)).iter().zip(panels) {
        let mut chart = ChartBuilder::on(area)
            .caption(name, ("sans-serif", 16))
            .margin(6)
            .x_label_area_size(18)
            .y_label_area_size(28)
            .build_cartesian_2d(0..SECONDS, 0..21_u32)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(3)
            .x_labels(6)
            .x_label_formatter(&|second| format!("{second} s"))
            .draw()?;
        for (counts, colour) in
            [(&offered, RGBColor(215, 215, 215)), (&passing(quota)?, RGBColor(30, 100, 180))]
        {
            let seconds = (0..).zip(counts).filter(|(_, count)| **count > 0);
            chart.draw_series(seconds.map(|(second, count)| {
                Rectangle::new([(second, 0), (second + 1, *count)], colour.filled())
            }))?;
        }
    }
    Ok(page.present()?)
}
