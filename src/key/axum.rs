//! Keys from axum's router and extractors.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::{FromRequestParts, MatchedPath, RawPathParams};
use http::request::Parts;

use super::key::{Key, Lookup, write_present};
use super::value::KeyValue;

type Value = Option<Arc<dyn KeyValue + Send + Sync>>;

/// What extractor keys found, each under its key's number, so that none runs twice.
#[derive(Clone, Default)]
struct Extracted(Vec<(u64, Value)>);

fn extracted(request: &Parts, id: u64) -> Option<&Value> {
    let Extracted(values) = request.extensions.get()?;
    values.iter().find_map(|(owner, value)| (*owner == id).then_some(value))
}

impl Key {
    /// The route that matched, such as `"/users/{id}"`. The layer must be inside the router:
    /// added with `Router::layer` or `route_layer`.
    pub fn route() -> Self {
        Self::reading(|request, key| {
            write_present(request.extensions.get().map(MatchedPath::as_str), key)
        })
    }

    /// A path parameter as decoded text. To make `7` and `007` one key, parse it as the handler
    /// does: `Key::extractor(|Path(id): Path<u64>| id)`.
    pub fn path_param(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::extracting((), move |params: RawPathParams| {
            params.iter().find_map(|(given, value)| (given == name).then(|| value.to_owned()))
        })
    }

    /// A value from any axum extractor, which may be async. A request that the extractor rejects
    /// lacks the key.
    pub fn extractor<E, K>(value: impl Fn(E) -> K + Send + Sync + 'static) -> Self
    where
        E: FromRequestParts<()> + 'static,
        K: KeyValue + Send + Sync + 'static,
    {
        Self::extractor_with_state((), value)
    }

    /// As [`extractor`](Self::extractor), for one that needs the application's state.
    pub fn extractor_with_state<S, E, K>(
        state: S,
        value: impl Fn(E) -> K + Send + Sync + 'static,
    ) -> Self
    where
        S: Send + Sync + 'static,
        E: FromRequestParts<S> + 'static,
        K: KeyValue + Send + Sync + 'static,
    {
        Self::extracting(state, move |extracted| Some(value(extracted)))
    }

    fn extracting<S, E, K>(state: S, value: impl Fn(E) -> Option<K> + Send + Sync + 'static) -> Self
    where
        S: Send + Sync + 'static,
        E: FromRequestParts<S> + 'static,
        K: KeyValue + Send + Sync + 'static,
    {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let id = KEYS.fetch_add(1, Relaxed);
        let shared = Arc::new((state, value));
        let lookup: Lookup<Parts> = Arc::new(move |request| {
            let shared = shared.clone();
            Box::pin(async move {
                if extracted(request, id).is_none() {
                    let (state, value) = &*shared;
                    let value = E::from_request_parts(request, state).await.ok().and_then(value);
                    let value = value.map(|value| Arc::new(value) as _);
                    request.extensions.get_or_insert_default::<Extracted>().0.push((id, value));
                }
            })
        });
        let mut key = Self::reading(move |request, key| {
            write_present(extracted(request, id).and_then(Option::as_ref), key)
        });
        key.lookups.push(lookup);
        key
    }
}
