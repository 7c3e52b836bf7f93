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
