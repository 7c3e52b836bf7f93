//! Three times capacity in real time: our adaptive limit beside the alternatives.
//!
//! `cargo bench -p benches --bench overload [workers] [cpu] [plot]`; `plot` redraws `docs/overload.svg`.
#![allow(clippy::disallowed_methods, reason = "benchmarks measure real time")]

mod support;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use plotters::prelude::*;
use support::{Rounds, wanted};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd, Gradient2, Vegas};
use tower_weir::*;

const WORKERS: usize = 20;
const SERVICE_TIME: f64 = 0.02;
/// Seconds: overload begins, measuring begins, and the run ends.
const TIMES: (f64, f64, f64) = (2.0, 7.0, 13.0);

type Work = BoxCloneService<(), (), BoxError>;

/// When each served request arrived and how long it took, and the limit over time.
#[derive(Default)]
struct Run {
    served: Vec<(f64, f64)>,
    limits: Vec<(f64, f64)>,
}

impl Run {
    fn latencies(&self, from: f64, to: f64) -> Rounds {
        Rounds(
            self.served
                .iter()
                .filter(|(arrived, _)| (from..to).contains(arrived))
                .map(|(_, latency)| *latency)
                .collect(),
        )
    }

    /// Responses a second, and their p99 in seconds.
    fn figures(&self, from: f64, to: f64) -> (f64, f64) {
        let latencies = self.latencies(from, to);
        (
            latencies.0.len() as f64 / (to - from),
            if latencies.0.is_empty() { f64::NAN } else { latencies.quantile(0.99) },
        )
    }
}

fn one_thread() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Open-loop Poisson arrivals at half of `capacity`, and then at three times it.
async fn offer(
    service: Work,
    capacity: f64,
    patience: f64,
    limit: impl Fn() -> Option<u64>,
) -> Run {
    let (start, run, mut next) = (Instant::now(), Arc::new(Mutex::new(Run::default())), 0.0);
    let mut requests = tokio::task::JoinSet::new();
    while next < TIMES.2 {
        if next > start.elapsed().as_secs_f64() {
            tokio::time::sleep_until((start + Duration::from_secs_f64(next)).into()).await;
            run.lock().unwrap().limits.extend(limit().map(|limit| (next, limit as f64)));
        }
        let (service, run, sent) = (service.clone(), run.clone(), Instant::now());
        requests.spawn(async move {
            if let Ok(Ok(())) =
                tokio::time::timeout(Duration::from_secs_f64(patience), service.oneshot(())).await
            {
                run.lock().unwrap().served.push((next, sent.elapsed().as_secs_f64()));
            }
        });
        next -= (1.0 - fastrand::f64()).ln() / capacity / if next < TIMES.0 { 0.5 } else { 3.0 };
    }
    requests.join_all().await;
    std::mem::take(&mut run.lock().unwrap())
}

/// Like a database, it finishes a request that it has been given even if the caller has gone.
fn workers() -> Work {
    let workers = Arc::new(Semaphore::new(WORKERS));
    BoxCloneService::new(tower::service_fn(move |()| {
        let workers = workers.clone();
        async move {
            let worker = workers.acquire_owned().await?;
            let work = tokio::time::sleep(Duration::from_secs_f64(
                SERVICE_TIME * (0.9 + 0.2 * fastrand::f64()),
            ));
            Ok(tokio::spawn(async move { (work.await, drop(worker)).0 }).await?)
        }
    }))
}

macro_rules! resilience {
    ($algorithm:ident) => {{
        let limited =
            AdaptiveLimiterLayer::new($algorithm::builder().build().unwrap()).layer(workers());
        BoxCloneService::new(
            ServiceBuilder::new()
                .load_shed()
                .service(limited.map_err(|error| BoxError::from(error.to_string()))),
        )
    }};
}

fn behind_workers() -> Vec<(&'static str, Run, f64)> {
    let fixed = |limit: u32| ConcurrencyLimitLayer::builder_for::<()>(limit).build().unwrap();
    let adaptive = ConcurrencyLimitLayer::builder_for::<()>(None).adaptive().build().unwrap();
    let runtime = one_thread();
    let _timers = runtime.enter();
    // Timers round up, so the capacity is measured.
    let calibration = runtime.block_on(offer(
        BoxCloneService::new(fixed(2 * WORKERS as u32).layer(workers())),
        WORKERS as f64 / SERVICE_TIME,
        9.0,
        || None,
    ));
    let (capacity, unloaded) =
        (calibration.figures(TIMES.1, TIMES.2).0, calibration.figures(0.0, TIMES.0).1);
    println!(
        "{WORKERS} workers serve {capacity:.0} a second, with an unloaded p99 of {:.1} ms.\n",
        unloaded * 1e3
    );
    println!("| Limit | Goodput | p99 |\n|---|---|---|");
    let sides = [
        ("tower-weir adaptive", BoxCloneService::new(adaptive.layer(workers()))),
        ("No limit", workers()),
        ("Fixed at 21", BoxCloneService::new(fixed(21).layer(workers()))),
        ("Fixed at 23", BoxCloneService::new(fixed(23).layer(workers()))),
        ("tower-resilience Gradient2", resilience!(Gradient2)),
        ("tower-resilience Vegas", resilience!(Vegas)),
        ("tower-resilience AIMD", resilience!(Aimd)),
    ];
    let run = |(name, service)| {
        let run = runtime.block_on(offer(service, capacity, 10.0 * unloaded, || {
            adaptive.snapshot().limits[0].limit
        }));
        let (goodput, p99) = run.figures(TIMES.1, TIMES.2);
        let p99 =
            if p99.is_nan() { "none served".into() } else { format!("{:.2}x", p99 / unloaded) };
        println!("| {name} | {:.1}% | {p99} |", 100.0 * goodput / capacity);
        (name, run, capacity)
    };
    sides.map(run).into()
}

/// One server thread, over HTTP/1.1 with at most 400 connections.
fn cpu_bound() {
    println!(
        "\n| axum with a 2 ms CPU-bound handler | Goodput | p99 at the client |\n|---|---|---|"
    );
    for is_protected in [false, true] {
        let burn = async || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(2) {}
        };
        let app = axum::Router::new().fallback(burn);
        let app = if is_protected { app.layer(ConcurrencyLimitLayer::adaptive()) } else { app };
        let server = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let uri: http::Uri = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        server.spawn(axum::serve(listener, app).into_future());

        let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
        let call = tower::service_fn(move |()| {
            let response = client.get(uri.clone());
            async move {
                let (head, body) = response.await?.into_parts();
                body.collect().await?;
                head.status.is_success().then_some(()).ok_or(BoxError::from("refused"))
            }
        });
        let call = ServiceBuilder::new().load_shed().concurrency_limit(400).service(call);
        let (goodput, p99) = one_thread()
            .block_on(offer(BoxCloneService::new(call), 500.0, 10.0, || None))
            .figures(TIMES.1, TIMES.2);
        println!(
            "| {} | {:.1}% | {:.0} ms |",
            if is_protected { "tower-weir adaptive" } else { "No limit" },
            goodput / 5.0,
            p99 * 1e3
        );
    }
}

fn plot(runs: &[(&str, Run, f64)]) -> Result<(), BoxError> {
    let page = SVGBackend::new("../docs/overload.svg", (720, 620)).into_drawing_area();
    page.fill(&WHITE)?;
    let panels = [
        ("tower-weir's limit (none until a backlog stands)", 40.0),
        ("Goodput, % of capacity", 120.0),
        ("p99 latency of those served, ms", 260.0),
    ];
    for (index, (area, (title, top))) in page.split_evenly((3, 1)).iter().zip(panels).enumerate() {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 17))
            .margin(8)
            .x_label_area_size(20)
            .y_label_area_size(36)
            .build_cartesian_2d(0.0..TIMES.2, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(5)
            .x_label_formatter(&|time| format!("{time} s"))
            .y_label_formatter(&|value| format!("{value}"))
            .draw()?;
        let shown = [
            (0, RGBColor(30, 100, 180)),
            (1, RGBColor(130, 130, 130)),
            (4, RGBColor(220, 120, 20)),
        ];
        for (side, colour) in shown.into_iter().take(if index == 0 { 1 } else { 3 }) {
            let (name, run, capacity) = &runs[side];
            let halves = (0..2 * TIMES.2 as u32)
                .map(|half| f64::from(half) / 2.0)
                .map(|from| (from + 0.25, run.figures(from, from + 0.5)));
            let points: Vec<_> = match index {
                0 => run.limits.iter().step_by(10).copied().collect(),
                1 => {
                    halves.map(|(time, (goodput, _))| (time, 100.0 * goodput / capacity)).collect()
                }
                _ => halves
                    .filter(|(_, (_, p99))| p99.is_finite())
                    .map(|(time, (_, p99))| (time, 1e3 * p99))
                    .collect(),
            };
            let line = chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
            line.label(*name).legend(move |(x, y)| {
                PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2))
            });
        }
        if index == 1 {
            chart.configure_series_labels().position(SeriesLabelPosition::LowerLeft).draw()?;
        }
    }
    Ok(page.present()?)
}

fn main() -> Result<(), BoxError> {
    let draws = std::env::args().any(|argument| argument == "plot");
    if wanted("workers") || draws {
        let runs = behind_workers();
        draws.then(|| plot(&runs)).transpose()?;
    }
    if wanted("cpu") {
        cpu_bound();
    }
    Ok(())
}
