//! Which requests count as the same caller.

use std::net::{IpAddr, SocketAddr};

use axum::Router;
use axum::body::Body;
use axum::extract::connect_info::MockConnectInfo;
use axum::extract::{FromRequestParts, Path};
use http::Request;
use http::request::Parts;
use tower_weir::*;

use crate::support::*;

fn once_for(key: impl Into<Key>) -> Router {
    let layer = RateLimitLayer::keyed(key, Quota::per_hour(1));
    handlers().route("/users/{id}", axum::routing::get(async || "ok")).layer(layer)
}

/// Within each group the requests are one key, and no two groups are.
async fn assert_groups<const N: usize>(key: impl Into<Key>, groups: [Vec<Request<Body>>; N]) {
    let app = once_for(key);
    for (index, group) in groups.into_iter().enumerate() {
        let expected: Vec<_> = (0..group.len()).map(|n| if n == 0 { 200 } else { 429 }).collect();
        assert_eq!(statuses(&app, group).await, expected, "group {index}");
    }
}

fn uris<const N: usize>(uris: [&str; N]) -> Vec<Request<Body>> {
    uris.map(get).into()
}

fn values<const N: usize>(name: &'static str, values: [&str; N]) -> Vec<Request<Body>> {
    values.map(|value| get("/").with(name, value)).into()
}

fn peers<const N: usize>(peers: [&str; N]) -> Vec<Request<Body>> {
    peers.map(|peer| get("/").sent_by(peer)).into()
}

#[tokio::test]
async fn a_missing_peer_is_a_500_and_one_log_line() {
    let (logs, app) = (Logs::capture(), once_for(Key::peer_ip()));
    assert_eq!(statuses(&app, uris(["/", "/"])).await, [500, 500]);
    assert_eq!(logs.count("into_make_service_with_connect_info"), 1);
    assert!(!text(send(&app, get("/")).await).await.contains("into_make_service"));

    let mocked = app.layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    assert_eq!(statuses(&mocked, uris(["/", "/"])).await, [200, 429]);
}

#[tokio::test]
async fn addresses_are_unmapped_and_grouped() {
    let by_56 = [
        peers(["192.0.2.1", "::ffff:192.0.2.1"]),
        peers(["::ffff:192.0.2.2"]),
        peers(["2001:db8:0:1::1", "2001:db8:0:ff::9"]),
        peers(["2001:db8:0:100::1"]),
    ];
    assert_groups(Key::peer_ip(), by_56).await;
    let by_64 = [peers(["2001:db8:0:1::1", "2001:db8:0:1::2"]), peers(["2001:db8:0:2::1"])];
    assert_groups(ClientIp::peer().ipv6_prefix(64), by_64).await;
}

#[tokio::test]
async fn an_untrusted_peer_cannot_pick_its_key() {
    for key in [Key::peer_ip(), Key::client_ip(["10.0.0.0/8"]).unwrap()] {
        let app = app(&RateLimitLayer::keyed(key, Quota::per_hour(2)));
        let forged = ["1.1.1.1", "2.2.2.2", "3.3.3.3"]
            .map(|ip| get("/").sent_by("203.0.113.9").with("x-forwarded-for", ip));
        assert_eq!(statuses(&app, forged).await, [200, 200, 429]);
    }
}

fn found(client: &ClientIp, name: &'static str, lines: &[&[u8]]) -> String {
    let request =
        lines.iter().fold(get("/").sent_by("10.0.0.2"), |request, line| request.with(name, line));
    client.of(&request.into_parts().0).unwrap().to_string()
}

#[test]
fn x_forwarded_for_is_read_from_the_right_in_every_spelling() {
    let client = ClientIp::behind([" 10.0.0.0/8 ", "fd00::/8", "::ffff:172.16.0.0/108"]).unwrap();
    let long = [&vec![b'x'; 100_000][..], b", 198.51.100.7"].concat();
    let cases: &[(&[&[u8]], &str)] = &[
        (&[b"192.0.2.66, 198.51.100.7, 10.0.0.1"], "198.51.100.7"),
        (&[b"192.0.2.66", b"198.51.100.7", b"10.0.0.1"], "198.51.100.7"),
        (&[b"198.51.100.7:5678,10.0.0.1:80"], "198.51.100.7"),
        (&[b"198.51.100.7,\t, ::ffff:10.0.0.1, fd00::1, 172.16.0.9,"], "198.51.100.7"),
        (&[b"2001:DB8::1"], "2001:db8::1"),
        (&[b"[2001:db8::1]:443"], "2001:db8::1"),
        (&[b"[fe80::1%eth0]"], "fe80::1"),
        (&[b"\"\xff\xfe open quote, 198.51.100.7"], "198.51.100.7"),
        (&[&long], "198.51.100.7"),
        (&[b"192.0.2.66, unknown, 10.0.0.1"], "10.0.0.1"),
        (&[b"192.0.2.66, 0.0.0.0"], "10.0.0.2"),
        (&[b"10.9.9.9, 10.0.0.1"], "10.9.9.9"),
        (&[], "10.0.0.2"),
    ];
    for (index, (lines, expected)) in cases.iter().enumerate() {
        assert_eq!(found(&client, "x-forwarded-for", lines), *expected, "case {index}");
    }
}

#[test]
fn forwarded_is_read_by_its_grammar() {
    let client = ClientIp::behind(["10.0.0.0/8"]).unwrap().header("Forwarded");
    for (line, expected) in [
        ("for=192.0.2.66, for=198.51.100.7;proto=https, For=10.0.0.1", "198.51.100.7"),
        (r#"by=10.0.0.2; for="[2001:db8:cafe::17]:47011""#, "2001:db8:cafe::17"),
        (r#"for="198.51.100.7:_hidden""#, "198.51.100.7"),
        (r#"for="unclosed, for=198.51.100.7"#, "198.51.100.7"),
        (r#"for=198.51.100.7;host="a\",for=1.1.1.1;b""#, "198.51.100.7"),
        ("for=198.51.100.7;host=a;for=1.1.1.1", "10.0.0.2"),
        ("for=192.0.2.66, for=_obfuscated", "10.0.0.2"),
        ("for=192.0.2.66, proto=https", "10.0.0.2"),
    ] {
        assert_eq!(found(&client, "forwarded", &[line.as_bytes()]), expected, "{line}");
    }
}

#[test]
fn hops_and_single_address_headers() {
    let two = ClientIp::behind_hops(2);
    assert_eq!(
        found(&two, "x-forwarded-for", &[b"1.1.1.1, 198.51.100.7, 203.0.113.1"]),
        "198.51.100.7"
    );
    assert_eq!(found(&two, "x-forwarded-for", &[b"1.1.1.1"]), "10.0.0.2");
    let real = ClientIp::behind(["10.0.0.2"]).unwrap().header("x-real-ip");
    assert_eq!(found(&real, "x-real-ip", &[b"198.51.100.7"]), "198.51.100.7");
    assert_eq!(found(&real, "x-forwarded-for", &[b"198.51.100.7"]), "10.0.0.2");
}

#[test]
fn nothing_that_a_client_writes_left_of_a_proxy_changes_the_address() {
    let mut rng = fastrand::Rng::with_seed(7);
    let pieces: [&[u8]; 14] = [
        b"\"",
        b"\\",
        b",",
        b";",
        b"for=",
        b"[",
        b"]",
        b":",
        b"%",
        b" ",
        b"10.0.0.1",
        b"1.1.1.1",
        b"::1",
        b"\xff",
    ];
    for (name, appended) in
        [("x-forwarded-for", ", 198.51.100.7"), ("forwarded", r#", for="198.51.100.7:1";by=_a"#)]
    {
        let client = ClientIp::behind(["10.0.0.0/8"]).unwrap().header(name);
        for _ in 0..20_000 {
            let noise: Vec<u8> =
                (0..rng.usize(..12)).flat_map(|_| pieces[rng.usize(..14)]).copied().collect();
            found(&client, name, &[&noise]);
            assert_eq!(
                found(&client, name, &[&[&noise, appended.as_bytes()].concat()]),
                "198.51.100.7"
            );
        }
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_proxy_on_a_unix_socket_is_trusted() {
    let (socket, _other) = tokio::net::UnixStream::pair().unwrap();
    let peer = axum::extract::ConnectInfo(socket.peer_addr().unwrap());
    let via = |ip| vec![get("/").holding(peer.clone()).with("x-forwarded-for", ip)];
    assert_groups(Key::client_ip(["10.0.0.0/8"]).unwrap(), [via("192.0.2.1"), via("192.0.2.2")])
        .await;

    // One that sends another header than the one that is read does not make its clients local.
    let layer = RateLimitLayer::builder()
        .limit(Limit::new("a", Quota::per_hour(0)))
        .exempt_addresses(ClientIp::behind(["10.0.0.0/8"]).unwrap(), ["127.0.0.0/8"]);
    let requests = [get("/"), get("/").with("x-real-ip", "192.0.2.1")];
    let requests = requests.map(|request| request.holding(peer.clone()));
    assert_eq!(statuses(&app(&layer.build().unwrap()), requests).await, [200, 429]);
}

#[tokio::test]
async fn an_overlooked_proxy_is_warned_of_once_at_the_first_refusal() {
    let proxied = |peer| get("/").sent_by(peer).with("x-forwarded-for", "192.0.2.1");
    let (logs, app) = (Logs::capture(), once_for(Key::peer_ip()));
    statuses(&app, [proxied("203.0.113.9"), proxied("203.0.113.9"), proxied("10.0.0.2")]).await;
    assert_eq!(logs.count("share one budget"), 0);
    statuses(&app, [proxied("10.0.0.2"), proxied("10.0.0.2")]).await;
    assert_eq!(logs.count("share one budget"), 1);
}

#[tokio::test]
async fn spellings_of_one_value_are_one_key() {
    let query = [
        uris(["/?k=a+b", "/?x=1&k=a%20b", "/?%6b=%61+b", "/?k=a+b&k=a%20b"]),
        uris(["/?k=A+b"]),
        uris(["/", "/?k="]),
    ];
    assert_groups(Key::query("k"), query).await;
    let cookies = [
        values("cookie", ["id=a/b", "x=1; id=a%2Fb", "id=\"a/b\" ;y=2", "%69d = a/b"]),
        values("cookie", ["xid=a/b", "id="]),
        values("cookie", ["id=1; id=2", "id=3; id=4"]),
    ];
    assert_groups(Key::cookie("id"), cookies).await;
    let mut one_host =
        values("host", ["a.example", "A.Example:8080", "a.example.", "me@a.example"]);
    one_host.push(get("https://A.example:1/"));
    let disagreeing =
        ["b", "c"].map(|host| get(&format!("http://{host}/")).with("host", "d")).into();
    let hosts =
        [one_host, values("host", ["[::1]:80", "[::1]"]), values("host", ["[::2]"]), disagreeing];
    assert_groups(Key::host(), hosts).await;
    let tokens = [
        values("authorization", ["Bearer abc", "bearer   abc"]),
        values("authorization", ["Bearer ABC"]),
    ];
    assert_groups(Key::header("Authorization"), tokens).await;
    assert_groups(Key::path_param("id"), [uris(["/users/a", "/users/%61"]), uris(["/users/b"])])
        .await;
}

#[tokio::test]
async fn routes_and_methods() {
    assert_groups(Key::route(), [uris(["/users/1", "/users/2"]), uris(["/nowhere", "/elsewhere"])])
        .await;
    let post = Request::post("/").body(Body::empty()).unwrap();
    assert_groups(Key::method(), [uris(["/", "/a"]), vec![post]]).await;
    assert_groups(
        Key::grpc_method(),
        [uris(["/a.S/Get", "/a.S/Get?x"]), uris(["/a.S/Put"]), uris(["/", "/a/b/c"])],
    )
    .await;
}

#[tokio::test]
async fn a_doubled_or_overlong_key_is_a_400_that_names_the_cause() {
    let app = once_for(by_user().or_skip().and(Key::query("\"k\"").or_skip()));
    for (request, cause) in [
        (user("a").with("x-user", "b"), "the x-user header has two different values"),
        (user(&"a".repeat(70_000)), "the x-user header is over 64 KiB or 256 lines"),
        (
            get("/?%22k%22=1&%22k%22=2").with("x-user", "a"),
            "the ?k? parameter has two different values",
        ),
    ] {
        let response = send(&app, request).await;
        assert_eq!(response.status(), 400);
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&text(response).await).unwrap()["detail"],
            cause
        );
    }
}

#[tokio::test]
async fn an_absent_key_shares_skips_refuses_or_falls_back() {
    let twice = async |key: Key| {
        statuses(&once_for(key), peers(["192.0.2.1", "192.0.2.2", "192.0.2.1"])).await
    };
    assert_eq!(twice(by_user()).await, [200, 429, 429]);
    assert_eq!(twice(by_user().or_skip()).await, [200, 200, 200]);
    assert_eq!(twice(by_user().or_refuse()).await, [400, 400, 400]);
    assert_eq!(twice(by_user().or(Key::peer_ip())).await, [200, 200, 429]);
    assert_eq!(twice(by_user().and(Key::peer_ip())).await, [200, 200, 429]);
}

#[tokio::test]
async fn combined_and_fallback_values_do_not_run_together() {
    assert_groups(
        Key::query("a").and(Key::query("b")),
        [uris(["/?a=xy&b=z"]), uris(["/?a=x&b=yz"]), uris(["/?a=x"]), uris(["/?b=x"])],
    )
    .await;
    assert_groups(by_user().or(Key::peer_ip()), [peers(["192.0.2.1"]), vec![user("192.0.2.1")]])
        .await;

    let layer = RateLimitLayer::keyed(Key::peer_ip().and(by_user()), Quota::per_hour(5));
    send(&app(&layer), user("ada").sent_by("192.0.2.1")).await;
    assert_eq!(remaining(&layer, "default", &(IpAddr::from([192, 0, 2, 1]), "ada")).await, 4);
}

#[test]
fn equal_values_are_one_key_whatever_their_type() {
    let limiter = RateLimiter::new(Quota::per_hour(9));
    let left = [
        limiter.check(&7_u8),
        limiter.check(&7_i64),
        limiter.check(&-7),
        limiter.check("7"),
        limiter.check(&String::from("7")),
    ];
    assert_eq!(left.map(|decision| decision.remaining()), [8, 7, 8, 8, 7]);
}

#[derive(Clone)]
struct Account(u64);

#[tokio::test]
async fn an_absent_extension_is_a_set_up_mistake_unless_there_is_a_fallback() {
    let (logs, key) = (Logs::capture(), Key::extension(|account: &Account| account.0));
    let of = |id| get("/").holding(Account(id));
    assert_eq!(
        statuses(&once_for(key.clone()), [of(1), of(1), of(2), get("/"), get("/")]).await,
        [200, 429, 200, 500, 500]
    );
    assert_eq!(logs.count("keys::Account"), 1);
    assert_eq!(status(&once_for(key.or(Key::method())), get("/")).await, 200);
}

impl FromRequestParts<u64> for Account {
    type Rejection = ();

    async fn from_request_parts(request: &mut Parts, accounts: &u64) -> Result<Self, ()> {
        tokio::time::sleep(ms(5)).await;
        Ok(Self(request.headers.get("x-user").ok_or(())?.len() as u64 % accounts))
    }
}

#[tokio::test(start_paused = true)]
async fn any_extractor_can_be_the_key_of_either_layer() {
    assert_groups(
        Key::extractor(|Path(id): Path<u64>| id),
        [uris(["/users/7", "/users/007"]), uris(["/users/8"])],
    )
    .await;
    let key = Key::extractor_with_state(2, |account: Account| account.0);
    assert_groups(
        key.clone(),
        [values("x-user", ["a", "abc"]), values("x-user", ["ab"]), uris(["/", "/"])],
    )
    .await;

    let app = handlers().layer(ConcurrencyLimitLayer::keyed(key, 1));
    let answers =
        timed(&app, ["a", "abc", "ab"].map(|name| user(name).with("x-delay", "100"))).await;
    assert_eq!(answers, [(200, 105), (429, 5), (200, 105)]);
}

#[tokio::test]
async fn an_upstream_is_a_host_and_a_port() {
    let groups = [
        uris(["http://a/", "http://A:80/x"]),
        uris(["https://a/", "https://a:443/"]),
        uris(["http://a:3001/"]),
        uris(["/", "/x"]),
    ];
    assert_groups(Key::upstream(), groups).await;
}

#[tokio::test]
async fn none_from_a_closure_is_an_absent_key() {
    let in_extension = || {
        let mut request = get("/");
        request.extensions_mut().insert(None::<u64>);
        request
    };
    for key in [
        Key::from_fn(|request: &Parts| request.uri.port_u16()),
        Key::extension(|id: &Option<u64>| ("tenant", *id)),
        Key::extension_ref(|id: &Option<u64>| id),
    ] {
        let requests = || [in_extension(), in_extension()];
        assert_eq!(statuses(&once_for(key.clone()), requests()).await, [200, 429]);
        assert_eq!(statuses(&once_for(key.clone().or_skip()), requests()).await, [200, 200]);
        assert_eq!(statuses(&once_for(key.or_refuse()), requests()).await, [400, 400]);
    }
}
