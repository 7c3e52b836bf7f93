//! A real axum server on loopback under `wrk`, which must be installed. The server has one thread.

mod support;

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use support::*;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_weir::*;

/// Requests a second.
fn under_wrk<'a>(app: Router) -> Side<'a> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
            async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
            },
        )
    });
    Box::new(move || {
        let output = Command::new("wrk")
            .args(["-t1", "-c64", "-d1s", &url])
            .output()
            .expect("wrk must be installed");
        let report = String::from_utf8_lossy(&output.stdout);
        report
            .lines()
            .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
            .unwrap()
    })
}

fn main() {
    let (bare, refill) =
        (|| Router::new().route("/", axum::routing::get(async || "ok")), Duration::from_secs(60));
    let ours = |burst: u32| {
        bare()
            .layer(RateLimitLayer::keyed(Key::peer_ip(), Quota::new(1, refill).burst(burst.into())))
    };
    let peer = |burst| {
        bare().layer(GovernorLayer::new(
            GovernorConfigBuilder::default()
                .period(refill)
                .burst_size(burst)
                .use_headers()
                .finish()
                .unwrap(),
        ))
    };
    let [bare, admitting, peer_admitting, refusing, peer_refusing] =
        race(13, [bare(), ours(100_000_000), peer(100_000_000), ours(1), peer(1)].map(under_wrk));

    println!(
        "Bare: {:.0} requests a second\n\n| Work | Ours | tower_governor | Target |\n|---|---|---|---|",
        bare.median()
    );
    for (work, ours, peer, target) in [
        ("Admitting with headers", admitting, peer_admitting, 96.0),
        ("Refusing everything", refusing, peer_refusing, 92.0),
    ] {
        let share = |side: &Rounds, quantile| 100.0 * side.quantile(quantile) / bare.median();
        let shown = |side| {
            format!("{:.1}% ({:.0}-{:.0})", share(side, 0.5), share(side, 0.25), share(side, 0.75))
        };
        println!(
            "| {work} | {} | {} | {target}% {} |",
            shown(&ours),
            shown(&peer),
            if share(&ours, 0.5) >= target { "met" } else { "MISSED" }
        );
    }
}
