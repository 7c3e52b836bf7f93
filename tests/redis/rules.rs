//! Rules whose state is in Redis.

use tower_weir::rules::{Rules, RulesLayer};

use crate::servers::*;
use crate::support::*;

#[tokio::test]
async fn nodes_share_their_rules_through_reloads() {
    let server = Server::start();
    let rules = |count: u32| -> Rules {
        let redis = format!(
            "[redis]\nurl = '{}'\nnamespace = 'a'\ntimeout = '5s'\non_failure = 'refuse'",
            server.url()
        );
        format!("{redis}\n[[rate]]\nname = 'api'\nquota = '{count}/h'\n[[concurrency]]\nname = 'db'\nlimit = {count}").parse().unwrap()
    };
    let layers = [(); 2].map(|()| RulesLayer::new(&rules(3)).unwrap());
    let [first, second] = layers.clone().map(|layer| handlers().layer(layer));
    assert_eq!(
        [passing(&first, 2, || get("/")).await, passing(&second, 5, || get("/")).await],
        [2, 1]
    );
    layers[0].reload(&rules(5)).unwrap();
    assert_eq!(passing(&first, 5, || get("/")).await, 2);
}

#[tokio::test]
async fn a_reload_also_changes_what_happens_in_an_outage() {
    let mut server = Server::start();
    let redis = format!("[redis]\nurl = '{}'\nnamespace = 'a'\ntimeout = '5s'", server.url());
    let rules = |keys: &str| {
        format!("{redis}\n[[rate]]\nname = 'api'\nquota = '2/h'\n{keys}").parse().unwrap()
    };
    let layer = RulesLayer::new(&rules("ban = '1h'")).unwrap();
    let app = handlers().layer(layer.clone());
    assert_eq!(status(&app, get("/")).await, 200);
    layer.reload(&rules("")).unwrap();
    server.kill();
    assert_eq!(passing(&app, 5, || get("/")).await, 1);
    assert_eq!(layer.snapshot().limits[0].refused, [(tower_weir::Reason::RateLimited, 4)]);
    layer.reload(&rules("on_failure = 'refuse'")).unwrap();
    assert_eq!(status(&app, get("/")).await, 503);
}
