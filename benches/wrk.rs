//! A real axum server on loopback under `wrk`, which must be installed. The server has one thread.

mod support;

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use http::{HeaderName, HeaderValue};
use support::*;
use tower::util::MapResponseLayer;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_weir::*;

const FIXED_HEADERS: [(HeaderName, HeaderValue); 2] = [
    (
        HeaderName::from_static("ratelimit"),
        HeaderValue::from_static("\"default\";r=99000000;t=60000000"),
    ),
    (HeaderName::from_static("ratelimit-policy"), HeaderValue::from_static("\"default\";q=1;w=60")),
];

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
    // The least that any layer with these headers can cost.
    let floor = bare().layer(MapResponseLayer::new(|mut response: axum::response::Response| {
        for (name, value) in FIXED_HEADERS {
            response.headers_mut().append(name, value);
        }
        response
    }));
    let apps = [bare(), floor, ours(100_000_000), peer(100_000_000), ours(1), peer(1)];
    let [bare, floor, admitting, peer_admitting, refusing, peer_refusing] =
        race(21, apps.map(under_wrk));

    println!(
        "Bare: {:.0} requests a second. With two fixed headers and no limit: {:.1}%\n\n| Work | Ours | tower_governor | Target |\n|---|---|---|---|",
        bare.median(),
        100.0 * floor.median() / bare.median()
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
