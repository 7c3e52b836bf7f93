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
