//! The tiered store under load, in real time.

use std::time::{Duration, Instant};

use axum::Router;
use tower_weir::*;

use crate::conformance::{NewStore, conformance};
use crate::exact::{api, shared};
use crate::servers::*;
use crate::support::*;

const RATE: u64 = 2_000;

struct Fleet {
    stores: Vec<RedisStore>,
    /// Each node has a runtime of its own, and dies with it.
    nodes: Vec<Option<(tokio::runtime::Runtime, Router)>>,
    _server: Server,
}

/// When each admitted request was sent and answered, and how many were refused.
#[derive(Default)]
struct Run {
    admitted: Vec<(Duration, Duration)>,
    refused: usize,
}

impl Fleet {
    fn new(quota: Quota) -> Self {
        let server = Server::start();
        let stores: Vec<_> = (0..5).map(|_| server.node().tiered()).collect();
        let runtime = || {
            tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap()
        };
        let nodes =
            stores.iter().map(|store| Some((runtime(), app(&shared(store.clone(), api(quota))))));
        Self { nodes: nodes.collect(), stores, _server: server }
    }

    /// Offers `per_second` for six seconds, split by new weights every two. A node whose weight
    /// is `None` is killed.
    fn offer(&mut self, per_second: u64, weights: [[Option<u32>; 5]; 3]) -> Run {
        let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(6));
        let (report, reports) = std::sync::mpsc::channel();
        for request in 0..6 * per_second {
            std::thread::sleep((secs(request) / per_second as u32).saturating_sub(start.elapsed()));
            let weights = weights[(request / per_second / 2) as usize];
            let mut pick = rng.u32(..weights.iter().flatten().sum::<u32>());
            for (node, weight) in self.nodes.iter_mut().zip(weights) {
                node.take_if(|_| weight.is_none())
                    .into_iter()
                    .for_each(|(runtime, _)| runtime.shutdown_background());
                if let Some((runtime, app)) = node.as_ref().filter(|_| Some(pick) < weight) {
                    let (app, report, sent) = (app.clone(), report.clone(), start.elapsed());
                    runtime.spawn(async move {
                        report.send((status(&app, user("a")).await, sent, start.elapsed()))
                    });
                }
                pick = pick.wrapping_sub(weight.unwrap_or(0));
            }
        }
        drop(report);
        let mut run = Run::default();
        for (status, sent, answered) in reports {
            if status == 200 { run.admitted.push((sent, answered)) } else { run.refused += 1 }
        }
        run
    }

    fn calls(&self) -> u64 {
        self.stores.iter().map(|store| store.snapshot().calls).sum()
    }
}

fn weights(weights: [i32; 5]) -> [Option<u32>; 5] {
    weights.map(|weight| weight.try_into().ok())
}

#[test]
fn overloaded_nodes_admit_what_one_limiter_would_as_nodes_join_and_die() {
    let even = [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1], [-1, 1, 1, 1, 1]];
    let skewed = [[27, 1, 1, 1, 0], [27, 1, 1, 1, 1], [27, -1, 1, 1, 1]];
    for (split, algorithm) in [
        (even, Algorithm::TokenBucket),
        (skewed, Algorithm::TokenBucket),
        (even, Algorithm::FixedWindow),
    ] {
        let mut fleet = Fleet::new(Quota::per_second(RATE).algorithm(algorithm));
        let Run { admitted, .. } = fleet.offer(3 * RATE, split.map(weights));
        for (from, to) in
            (0..60).flat_map(|from| (from + 1..=61).map(move |to| (ms(100 * from), ms(100 * to))))
        {
            let inside =
                admitted.iter().filter(|(sent, answered)| *sent >= from && *answered < to).count();
            let periods = (to - from).as_secs_f64();
            let exact = RATE as f64
                * if algorithm == Algorithm::TokenBucket {
                    1.0 + periods
                } else {
                    1.0 + periods.ceil()
                };
            assert!(
                inside as f64 <= 1.01 * exact,
                "{inside} from {from:?} to {to:?}, {algorithm:?}"
            );
        }
        let due = if algorithm == Algorithm::TokenBucket { 7.0 } else { 6.0 } * RATE as f64;
        println!("{algorithm:?}: {} of {due} in {} calls", admitted.len(), fleet.calls());
        assert!(admitted.len() as f64 >= 0.95 * due, "{} of {due}, {algorithm:?}", admitted.len());
        assert!(fleet.calls() < 900, "{} calls", fleet.calls());
    }
}

#[test]
fn nodes_under_the_quota_refuse_nothing_while_load_shifts() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow] {
        let mut fleet = Fleet::new(Quota::per_second(RATE).algorithm(algorithm));
        // The worst time for a shift is just before a window ends, with leases that will go unused.
        let past = std::time::UNIX_EPOCH.elapsed().unwrap().subsec_millis();
        std::thread::sleep(ms(u64::from(1_900 - past) % 1_000));
        let run = fleet.offer(
            RATE * 9 / 10,
            [[1, 1, 1, 1, 0], [27, 1, 1, 1, 0], [0, 1, 1, 27, 1]].map(weights),
        );
        println!("{algorithm:?}: {} refused in {} calls", run.refused, fleet.calls());
        assert!(run.refused * 1_000 < run.admitted.len(), "{} refused, {algorithm:?}", run.refused);
        assert!(fleet.calls() < 900, "{} calls", fleet.calls());
    }
}

#[tokio::test]
async fn what_a_node_does_not_use_goes_back_and_small_bursts_stay_exact() {
    let server = Server::start();
    for (name, quota, sent) in [("a", 10_000, 500), ("b", 50, 30)] {
        let [first, second] =
            [(); 2].map(|()| shared(server.node().tiered(), api(Quota::per_month(quota))));
        assert_eq!(passing(&app(&first), sent, || user(name)).await, sent);
        let left = quota - sent as u64;
        assert_eq!(remaining(&second, "api", name).await < left, quota > 100);
        eventually("the lease is back", async || remaining(&second, "api", name).await == left)
            .await;
    }
}

async fn tiered_store(check: impl AsyncFn(NewStore<'_>)) {
    let (server, namespaces) = (Server::start(), std::cell::Cell::new(0));
    let namespace = || namespaces.replace(namespaces.get() + 1).to_string();
    check(&|| patient(RedisStore::new(server.url(), &namespace())).tiered().into()).await;
}

// Limits that wait stay exact. The rest of the suite asks for an exactness that leases give up.
conformance!(tiered_store: waiters_are_served_in_order_at_their_turns
    a_full_queue_refuses_and_a_waiter_that_leaves_frees_its_turn
    a_waiter_that_leaves_has_paid_no_other_limit);
