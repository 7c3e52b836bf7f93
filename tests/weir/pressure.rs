//! Shedding for the runtime's delay and for the CPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::error_handling::HandleErrorLayer;
use futures_util::future::join_all;
use tower_weir::*;

use crate::support::*;

/// A handler that keeps its thread for as many milliseconds as its path says.
fn blocking() -> Router {
    Router::new()
        .fallback(async |uri: http::Uri| std::thread::sleep(ms(uri.path()[1..].parse().unwrap())))
}

/// Keeps 40 requests of 2 ms in the run queue. Gives the share refused of each priority.
async fn crowd(app: &Router, time: Duration) -> [f64; 2] {
    let (start, mut refused, mut rounds) = (Instant::now(), [0.0; 2], 0.0);
    while start.elapsed() < time {
        let one = |n: usize| {
            let app = app.clone();
            tokio::spawn(async move {
                status(&app, get("/2").with("x-priority", ["low", "high"][n % 2])).await
            })
        };
        for (n, status) in join_all((0..40).map(one)).await.into_iter().enumerate() {
            refused[n % 2] += f64::from(status.unwrap() == 429);
        }
        rounds += 20.0;
        tokio::task::yield_now().await;
    }
    refused.map(|refused| refused / rounds)
}

#[tokio::test]
async fn a_standing_run_queue_is_shed_lowest_priority_first() {
    let pressure = PressureLayer::builder()
        .priority(priority_header)
        .cpu_source(|| Some(0.0))
        .build()
        .unwrap();
    let adaptive =
        ConcurrencyLimitLayer::builder(None).adaptive().priority(priority_header).build().unwrap();
    for app in [blocking().layer(pressure), blocking().layer(adaptive)] {
        crowd(&app, ms(700)).await;
        let [low, high] = crowd(&app, ms(300)).await;
        assert!(low > high && high > 0.0 && high < 1.0, "{low} {high}");
    }
}

#[cfg(feature = "all")]
#[tokio::test]
async fn the_run_queue_sheds_only_the_layers_that_watch_it() {
    let adaptive = || ConcurrencyLimitLayer::builder(None).adaptive();
    let pressure = |text| rules::RulesLayer::new(&crate::rules::rules(text)).unwrap();
    let (client, from_rules) = (
        adaptive().build().unwrap(),
        // A rule that has the name of a signal does not answer for it.
        pressure(
            "[pressure]\n[[rate]]\nname = 'scheduling-delay'\nquota = 'unlimited'\ndegrade = true",
        ),
    );
    let patient = pressure("[pressure]\nmax_delay = '1m'\nmax_cpu = '100%'");
    let deaf = adaptive().ignore_scheduling_delay().build().unwrap();
    let app =
        blocking().layer(from_rules.clone()).layer(patient.clone()).layer(deaf.clone()).layer((
            HandleErrorLayer::new(async |_| http::StatusCode::TOO_MANY_REQUESTS),
            client.clone().outbound(),
        ));
    let start = Instant::now();
    while crowd(&app, secs(1)).await[0] < 0.1 {
        assert!(start.elapsed() < secs(30), "nothing was shed");
    }
    assert!(from_rules.snapshot().refused > 0);
    assert_eq!(
        [client.snapshot(), deaf.snapshot(), patient.snapshot()].map(|seen| seen.refused),
        [0; 3]
    );
}

#[tokio::test]
async fn one_stall_sheds_nothing() {
    let app = blocking().layer(ConcurrencyLimitLayer::adaptive());
    // The first request of each round sends a probe, which waits behind the stall. The others
    // come while the probe is overdue, and would be shed if the first stall had counted as overload.
    for stall in ["/400", "/50"] {
        let requests = [stall].into_iter().chain(["/0"; 50]).map(get);
        assert_eq!(statuses(&app, requests).await, [200; 51]);
        // This lets the probe arrive, late.
        tokio::time::sleep(ms(2)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_cpu_sheds_only_while_latency_is_unhealthy() {
    let percent = Arc::new(AtomicU32::new(0));
    let source = percent.clone();
    let layer = PressureLayer::builder()
        .priority(priority_header)
        .cpu_source(move || Some(f64::from(source.load(Relaxed)) / 100.0));
    let app = handlers().layer(layer.build().unwrap());
    let refused = async |cpu, delay: &'static str, rounds| {
        percent.store(cpu, Relaxed);
        let mut refused = [0; 2];
        for _ in 0..rounds {
            let requests = (0..20).map(|n| {
                get("/").with("x-delay", delay).with("x-priority", ["low", "high"][n % 2])
            });
            timed(&app, requests)
                .await
                .iter()
                .enumerate()
                .for_each(|(n, (status, _))| refused[n % 2] += usize::from(*status == 429));
        }
        refused
    };
    assert_eq!(refused(40, "10", 100).await, [0, 0]);
    assert_eq!(refused(100, "12", 200).await, [0, 0]);
    let [low, high] = refused(100, "50", 10).await;
    assert!(low > 0 && high == 0, "{low} {high}");
    refused(60, "10", 400).await;
    assert_eq!(refused(60, "50", 40).await, [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_cannot_be_read_is_said_once() {
    let (logs, app) = (
        Logs::capture(),
        handlers().layer(PressureLayer::builder().cpu_source(|| None).build().unwrap()),
    );
    assert_eq!(passing(&app, 20, || get("/").with("x-delay", "100")).await, 20);
    assert_eq!(logs.count("CPU use cannot be read"), 1);

    let (logs, app) = (Logs::capture(), handlers().layer(PressureLayer::new()));
    assert_eq!(passing(&app, 20, || get("/").with("x-delay", "100")).await, 20);
    assert_eq!(logs.count("CPU use cannot be read"), usize::from(!cfg!(target_os = "linux")));
}
