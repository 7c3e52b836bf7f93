//! Changing the rules while requests run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_weir::rules::{Rules, RulesLayer};
use tower_weir::*;

use crate::rules::rules;
use crate::support::*;

fn hourly(count: u32) -> String {
    format!("[[rate]]\nname = 'api'\nquota = '{count}/h'\n")
}

#[tokio::test(start_paused = true)]
async fn state_is_kept_by_name_and_a_bad_set_changes_nothing() {
    let layer = RulesLayer::new(&rules(&hourly(5))).unwrap();
    let app = handlers().layer(layer.clone());
    assert_eq!(passing(&app, 9, || get("/")).await, 5);
    layer.reload(&rules(&format!("{}algorithm = 'sliding-log'\nban = '1m'", hourly(8)))).unwrap();
    assert!(layer.reload(&Rules::default()).is_err());
    assert_eq!(passing(&app, 9, || get("/")).await, 3);
    let snapshot = layer.snapshot();
    assert_eq!(
        (&*snapshot.limits[0].refused, snapshot.reloads),
        (&[(Reason::RateLimited, 4), (Reason::Banned, 6)][..], Some((1, 1)))
    );
    layer.reload(&rules(&hourly(8).replace("api", "renamed"))).unwrap();
    assert_eq!(passing(&app, 9, || get("/")).await, 8);
}

#[tokio::test(start_paused = true)]
async fn requests_in_flight_and_in_queues_go_on_under_the_new_numbers() {
    let with = |rate, limit| {
        rules(&format!(
            "[[rate]]\nname='a'\nquota='{rate}'\nburst=2\nmax_wait='9m'\n[[concurrency]]\nname='b'\nlimit={limit}\nqueue={{length=9,max_wait='9m'}}"
        ))
    };
    let layer = RulesLayer::new(&with("1/min", 1)).unwrap();
    let app = handlers().layer(layer.clone());
    let answers = tokio::spawn(async move {
        timed(&app, [(); 3].map(|()| get("/").with("x-delay", "5000"))).await
    });
    sleep(secs(3)).await;
    layer.reload(&with("1/s", 2)).unwrap();
    assert_eq!(answers.await.unwrap(), [(200, 5_000), (200, 8_000), (200, 10_000)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_hundred_reloads_under_load_lose_no_request_and_give_away_no_burst() {
    let version = |n: u32| {
        let mut tables = [
            hourly(1_000 - n % 2),
            "[[rate]]\nname = 'wide'\nkey = 'method'\nquota = '999999999/s'\n".into(),
        ];
        tables.rotate_left(n as usize % 2);
        rules(&format!(
            "{}[[concurrency]]\nname = 'db'\nlimit = {}\nqueue = {{ length = 99, max_wait = '9s' }}",
            tables.concat(),
            1 + n % 3
        ))
    };
    let layer = RulesLayer::builder(&version(0)).clock(ManualClock::new()).build().unwrap();
    let done = Arc::new(AtomicBool::new(false));
    let caller = |_| {
        let (app, done) = (handlers().layer(layer.clone()), done.clone());
        tokio::spawn(async move {
            let mut counts = [0, 0];
            while !done.load(SeqCst) || counts[1] == 0 {
                counts[usize::from(status(&app, get("/").with("x-delay", "0")).await == 429)] += 1;
                tokio::task::yield_now().await;
            }
            counts
        })
    };
    let callers: Vec<_> = (0..8).map(caller).collect();
    for n in 1..=100 {
        layer.reload(&version(n)).unwrap();
        sleep(ms(10)).await;
    }
    done.store(true, SeqCst);
    let [passed, refused] = join_all(callers)
        .await
        .into_iter()
        .flatten()
        .fold([0, 0], |sum, counts| [sum[0] + counts[0], sum[1] + counts[1]]);
    let snapshot = layer.snapshot();
    assert_eq!((passed, snapshot.admitted, snapshot.refused), (1_000, 1_000, refused));
    assert_eq!(
        (snapshot.limit("db").unwrap().in_flight, &*snapshot.limit("db").unwrap().refused),
        (Some(0), &[][..])
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_watched_file_may_be_rewritten_renamed_over_or_relinked() {
    let directory = tempfile::tempdir().unwrap();
    let [path, next, target] =
        ["rules.toml", "next", "target"].map(|name| directory.path().join(name));
    std::fs::write(&path, hourly(1)).unwrap();
    let layer = RulesLayer::new(&Rules::from_file(&path).unwrap()).unwrap();
    let watching = tokio::spawn(layer.clone().watch(path.clone()));
    let becomes = async |limit, reloads| {
        eventually("the file is noticed", async || layer.snapshot().reloads == Some(reloads)).await;
        assert_eq!(layer.snapshot().limits[0].limit, Some(limit));
    };

    std::fs::write(&path, hourly(2)).unwrap();
    becomes(2, (1, 0)).await;
    std::fs::write(&next, hourly(3)).and_then(|()| std::fs::rename(&next, &path)).unwrap();
    becomes(3, (2, 0)).await;
    std::fs::write(&target, hourly(4))
        .and_then(|()| std::os::unix::fs::symlink(&target, &next))
        .unwrap();
    std::fs::rename(&next, &path).unwrap();
    becomes(4, (3, 0)).await;
    for (failures, bad) in (1..).zip(["", &hourly(55)[..30]]) {
        std::fs::write(&target, bad).unwrap();
        becomes(4, (3, failures)).await;
    }
    std::fs::remove_file(&target).unwrap();
    becomes(4, (3, 3)).await;
    watching.abort();
}

#[tokio::test(start_paused = true)]
async fn an_edit_elsewhere_does_not_open_an_adaptive_limit_to_its_queue() {
    let adaptive = "[[concurrency]]\nname = 'db'\nlimit = 'adaptive'\ncontroller = 'aimd'\n\
        queue = { length = 999, max_wait = '9m' }\n";
    let layer = RulesLayer::new(&rules(&(hourly(9_000) + adaptive))).unwrap();
    let app = handlers().layer(layer.clone());
    let _requests: Vec<_> =
        (0..500).map(|_| started(send(&app, get("/").with("x-delay", "9000")))).collect();
    let state =
        || layer.snapshot().limit("db").map(|db| (db.limit, db.in_flight, db.waiting)).unwrap();
    let before = state();
    assert!(before.2 > 100, "{before:?}");
    layer.reload(&rules(&(hourly(9_001) + adaptive))).unwrap();
    assert_eq!(state(), before);
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_rate_keeps_what_it_has_learnt() {
    let adaptive = |count| {
        rules(&format!("[[rate]]\nname = 'api'\nquota = '{count}/s'\nadaptive_floor = 100"))
    };
    let layer = RulesLayer::new(&adaptive(5_000)).unwrap();
    let app = handlers().layer(layer.clone());
    passing(&app, 100, || get("/").with("x-status", "503").with("x-delay", "10")).await;
    assert_eq!(layer.snapshot().limits[0].limit, Some(100));
    layer.reload(&adaptive(4_000)).unwrap();
    assert_eq!(layer.snapshot().limits[0].limit, Some(100));
}

#[tokio::test(start_paused = true)]
async fn max_keys_can_be_raised_and_lowered() {
    let capped = |keys| rules(&format!("{}key = 'header:x-user'\nmax_keys = {keys}", hourly(2)));
    let layer = RulesLayer::new(&capped(1_000)).unwrap();
    let (app, held) = (handlers().layer(layer.clone()), || layer.snapshot().limits[0].keys_held);
    let visit = async |users: std::ops::Range<u32>| {
        statuses(&app, users.map(|n| user(&n.to_string()))).await
    };
    assert_eq!(passing(&app, 3, || user("spent")).await, 2);
    visit(0..3_000).await;
    assert!(held() <= 1_000);

    layer.reload(&capped(2_000_000)).unwrap();
    visit(3_000..23_000).await;
    assert!(held() > 20_000);
    assert_eq!(status(&app, user("spent")).await, 429);

    layer.reload(&capped(1_000)).unwrap();
    visit(23_000..43_000).await;
    assert!(held() <= 1_000, "{}", held());
    assert_eq!(status(&app, user("spent")).await, 429);
}

#[tokio::test(start_paused = true)]
async fn metrics_go_on_counting_through_an_edit_and_forget_a_rule_that_is_gone() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let breaker = |open_for| {
        rules(&format!("[[breaker]]\nname = 'b'\nmin_calls = 1\nopen_for = '{open_for}'"))
    };
    let layer = RulesLayer::builder(&breaker("1h")).metrics("api").build().unwrap();
    let app = handlers().layer(layer.clone());
    let shows = async |lines: [&str; 2]| {
        sleep(secs(1)).await;
        let page = recorder.handle().render();
        assert!(lines.iter().all(|line| page.lines().any(|given| given == *line)), "{page}");
    };
    let refused = r#"weir_refused_total{layer="api",limit="b",reason="breaker_open"} 150"#;

    passing(&app, 101, || get("/").with("x-status", "500")).await;
    layer.reload(&breaker("2h")).unwrap();
    passing(&app, 51, || get("/").with("x-status", "500")).await;
    shows([refused, r#"weir_breaker_open{layer="api",limit="b"} 1"#]).await;
    layer.reload(&rules(&hourly(1))).unwrap();
    shows([refused, r#"weir_breaker_open{layer="api",limit="b"} 0"#]).await;
}
