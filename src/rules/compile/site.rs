//! The `[client_ip]` and `[redis]` tables.

use super::compiled::{Compiled, set};
use crate::clock::Clock;
use crate::error::{ConfigError, require};
use crate::key::client_ip::ClientIp;
use crate::rate::charge::{Site, StoreFailure};
use crate::rules::schema;
use crate::rules::schema::{OnFailure, Rules};

pub(super) fn client(table: Option<&schema::ClientIp>) -> Result<ClientIp, ConfigError> {
    let Some(table) = table else { return Ok(ClientIp::peer()) };
    require(
        table.hops.is_none() || table.trusted_proxies.is_none(),
        "hops and trusted_proxies exclude each other; remove one",
    )?;
    require(
        table.header.is_none() || table.hops.is_some() || table.trusted_proxies.is_some(),
        "header counts only from trusted proxies; add trusted_proxies or hops",
    )?;
    let behind =
        table.trusted_proxies.as_ref().map(|ranges| ClientIp::behind(&ranges.0)).transpose();
    let behind =
        behind.map_err(|error| ConfigError::new(format!("in trusted_proxies, {error}")))?;
    let mut client =
        behind.or(table.hops.map(ClientIp::behind_hops)).unwrap_or_else(ClientIp::peer);
    client = set(client, table.header.as_deref().map(str::trim), ClientIp::header);
    client = set(client, table.ipv6_prefix, ClientIp::ipv6_prefix);
    client.error.take().map_or(Ok(client), Err)
}

pub(super) fn site(
    rules: &Rules,
    old: Option<&Compiled>,
    clock: &Clock,
) -> Result<Site, ConfigError> {
    match (&rules.redis, old.filter(|old| old.rules.redis == rules.redis)) {
        (_, Some(old)) => Ok(old.site.clone()),
        (None, _) => Ok(Site { clock: clock.clone(), store: None }),
        #[cfg(feature = "redis")]
        (Some(table), _) => Ok(Site { clock: clock.clone(), store: Some(store(table)?) }),
        #[cfg(not(feature = "redis"))]
        (Some(_), _) => {
            Err(ConfigError::new("this build has no Redis; turn on tower-weir's `redis` feature"))
        }
    }
}

#[cfg(feature = "redis")]
fn store(table: &schema::Redis) -> Result<crate::RedisStore, ConfigError> {
    use crate::RedisStore;

    let (namespace, is_tiered) =
        (table.namespace.as_str(), table.mode == Some(schema::Mode::Tiered));
    let mut store = match (&table.url, &table.cluster, &table.sentinels) {
        (Some(url), None, None) => RedisStore::new(&url.0, namespace),
        (None, Some(nodes), None) => {
            RedisStore::cluster(nodes.0.iter().map(|url| &url.0), namespace)
        }
        (Some(url), None, Some(sentinels)) => {
            RedisStore::sentinel(sentinels.0.iter().map(|url| &url.0), &url.0, namespace)
        }
        _ => Err(ConfigError::new("give url alone, cluster alone, or url with sentinels")),
    }?;
    require(
        is_tiered || table.tolerance.is_none(),
        "tolerance is for mode = \"tiered\"; remove it",
    )?;
    store = set(store, table.timeout, |store, timeout| store.timeout(timeout.0));
    store = set(store, is_tiered.then_some(()), |store, ()| store.tiered());
    store = set(store, table.tolerance, |store, share| store.tolerance(share.0.share()));
    let store = store.with(|settings| settings.is_for_rules = true);
    store.0.settings.check().map(|()| store)
}

impl Compiled {
    pub(super) fn on_failure(&self, own: Option<OnFailure>) -> StoreFailure {
        match own.or(self.rules.redis.as_ref().and_then(|redis| redis.on_failure)) {
            None | Some(OnFailure::Local) => StoreFailure::Local,
            Some(OnFailure::Allow) => StoreFailure::Allow,
            Some(OnFailure::Refuse) => StoreFailure::Refuse,
        }
    }
}
