//! Only the first 256 kinds of layer with headers in a process take the short way. This file sorts last, so
//! that it leaves those to the other tests.

use tower_weir::*;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn every_layer_writes_its_own_headers_and_refunds_to_its_own_limit() {
    let closed = layer_of([Limit::new("closed", Quota::per_hour(0)).by(by_user().or_skip())]);
    let layers: Vec<_> = (10..310)
        .map(|count| (count, layer_of([Limit::new("n".repeat(64), Quota::per_hour(count))])))
        .collect();
    for (count, layer) in &layers {
        let (app, name) = (app(&closed).layer(layer.clone()), "n".repeat(64));
        assert_eq!(statuses(&app, [get("/"), user("a"), user("a")]).await, [200, 429, 429]);
        let response = send(&app, get("/")).await;
        let state = header(&response, "ratelimit");
        assert!(state.starts_with(&format!("\"{name}\";r={};t=", count - 2)), "{state}");
        assert_eq!(header(&response, "ratelimit-policy"), format!("\"{name}\";q={count};w=3600"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_longest_name_and_numbers_fit_in_a_header() {
    let (name, most) = ("n".repeat(64), 999_999_999_999_999);
    let app = app(&layer_of([Limit::new(&*name, Quota::new(most, secs(3_000_000_000)))]));
    for left in [most - 1, most - 2] {
        let response = send(&app, get("/")).await;
        assert_eq!(header(&response, "ratelimit"), format!("\"{name}\";r={left};t=1"));
    }
}
