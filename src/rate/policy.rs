//! A layer's limits, checked and ready to turn requests into charges.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::adaptive::AdaptiveQuota;
use super::charge::{Charge, Site};
use super::limit::{Limit, Readers};
#[cfg(feature = "redis")]
use super::redis::limit::Shared;
#[cfg(feature = "redis")]
use super::redis::limit::SharedLimit;
use super::set::{Charges, LimitSet, Remote};
use super::state::{Current, LimitState};
use crate::error::{ConfigError, check_name, require};
use crate::http::quota_headers::{HeaderItem, HeaderLabel};
use crate::key::key::{Key, KeyError, Reader};
use crate::key::plans::{Choice, Chooser};
use crate::limit_info::LimitInfo;
use crate::monitor::timer::{Classifier, Classify, RequestTimer};
use crate::outcome::Outcome;
use crate::priority::Priority;
use crate::quota::{MAX_COUNT, Quota};
use crate::rejection::Rejection;

/// Each limit that applies holds a lock and a stack frame while a request is decided.
const MAX_LIMITS: usize = 256;

/// What a rules file adds to a layer.
pub(crate) struct Lineage<R> {
    /// Gives the limits that apply to a request, in order, without asking each.
    pub(crate) selector: Option<Reader<R, SmallVec<[u32; 8]>>>,
    /// The limits whose state goes on under the same names.
    pub(crate) predecessor: Option<Arc<LimitSet>>,
}

pub(crate) struct RatePolicy<R> {
    selector: Option<Reader<R, SmallVec<[u32; 8]>>>,
    pub(crate) stack: Arc<LimitSet>,
    rules: Box<[Rule<R>]>,
    /// Whether any key has async work to do first.
    pub(crate) looks_up: bool,
    pub(crate) has_shadows: bool,
    pub(crate) is_metered: bool,
    pub(crate) adapts: bool,
    pub(crate) counts_outcomes: bool,
}

/// One limit's way from a request to a charge.
struct Rule<R> {
    readers: Readers<R>,
    chooser: Chooser<R, Quota>,
    /// For each priority, the share of the capacity that it must leave.
    floors: Option<[f64; Priority::LEVELS]>,
    /// `None` if the limit is left out of the headers.
    label: Option<HeaderLabel>,
    bad_lookup: KeyError,
    adaptive: Option<Arc<AdaptiveQuota>>,
}

pub(crate) struct LoneLimit<'a, R> {
    pub(crate) account: &'a Arc<LimitState>,
    pub(crate) key: Option<&'a Key<R>>,
    pub(crate) label: Option<&'a HeaderLabel>,
}

/// What holds for a request under every limit that does not work it out for itself.
#[derive(Clone, Copy)]
pub(crate) struct Given {
    pub(crate) key: u64,
    pub(crate) cost: u64,
    pub(crate) priority: Priority,
}

impl Given {
    /// For a layer, where a limit without a key counts under 0.
    #[inline]
    pub(crate) fn alone(priority: Priority) -> Self {
        Self { key: 0, cost: 1, priority }
    }
}

impl<R: 'static> Rule<R> {
    fn new(
        limit: Limit<R>,
        keys_are_given: bool,
        judge: Classifier,
        old: Option<&LimitState>,
    ) -> Result<(Self, Arc<LimitState>), ConfigError> {
        let Limit {
            name,
            plans,
            mut bounds,
            shadow,
            metered,
            hidden,
            floor: least,
            on_failure,
            kept,
            readers,
        } = limit;
        check_name(&name)?;
        readers.key.as_ref().map_or(Ok(()), |key| key.check())?;
        require(
            !(metered && readers.counts.is_some()),
            "a limit cannot be both metered and counted by outcome; report a cost of 0 instead",
        )?;
        require(
            !(keys_are_given && (metered || readers.counts.is_some())),
            "a Budget sees no response; use Reservation::settle or refund instead of metered \
             and count_only",
        )?;
        require(
            kept.iter().all(|(_, share)| *share > 0.0)
                && kept.iter().map(|(_, share)| share).sum::<f64>() < 1.0,
            "keep_for takes shares above 0 that add up to less than 1, such as 0.2 for a fifth",
        )?;
        let floor = |level: usize| {
            kept.iter().filter(|(above, _)| *above as usize > level).map(|(_, share)| share).sum()
        };

        let keyed = keys_are_given || readers.key.is_some();
        if !keyed {
            bounds.max_keys = bounds.max_keys.min(1);
        }
        let (chooser, named, otherwise) = plans.into_parts()?;
        require(
            keyed || named.is_empty(),
            "plans only choose the quota, so all callers would share one budget; give the limit a key",
        )?;
        let home = otherwise.terms()?;
        require(
            least.is_none_or(|floor| {
                (1..home.count()).contains(&floor) && chooser.is_fixed() && !keys_are_given
            }),
            "adaptive needs a layer's limit with one quota, and a floor from 1 to under its count",
        )?;
        let plans = named
            .into_iter()
            .map(|(name, quota)| Ok((name, Current::new(Some(quota.terms()?.into())))))
            .collect::<Result<_, ConfigError>>()?;
        let account = LimitState {
            plans,
            varies: !chooser.is_fixed(),
            shadow,
            metered,
            settles: keys_are_given || metered || readers.counts.is_some(),
            on_failure,
            priced: readers.cost.is_some(),
            ..LimitState::new(LimitInfo::new(&name, keyed), home, bounds)?
        };
        let account = Arc::new(match old.filter(|old| old.tag.keyed == keyed) {
            Some(old) => account.succeeding(old),
            None => account,
        });
        let rule = Self {
            adaptive: least.map(|floor| AdaptiveQuota::new(&account, floor, otherwise, judge)),
            readers,
            chooser,
            floors: (!kept.is_empty()).then(|| std::array::from_fn(floor)),
            label: (!hidden && !shadow).then(|| HeaderLabel::new(&name, account.ledger.home())),
            bad_lookup: KeyError::unset(
                "a quota that was looked up for a request cannot work; check its period, burst \
                 and billing day",
            ),
        };
        Ok((rule, account))
    }

    #[inline]
    fn applies(&self, request: &R) -> bool {
        self.readers.when.iter().all(|applies| applies(request))
    }

    /// Fills in a charge where it lies, as it is large and a copy of fresh values stalls.
    #[inline]
    fn fill_in(
        &self,
        charge: &mut Charge,
        stack: &LimitSet,
        account: &LimitState,
        request: &R,
        priority: Priority,
    ) -> Result<(), KeyError> {
        charge.terms = match self.chooser.choose(request)? {
            Choice::Otherwise => account.quota.get(),
            Choice::Named(name) => account.plan(name).unwrap_or(&account.quota).get(),
            Choice::LookedUp(quota) => {
                Some(quota.terms().map_err(|_| self.bad_lookup.clone())?.into())
            }
        };
        let terms = account.ledger.terms(charge);
        if terms.unlimited {
            return Err(KeyError::Skip);
        }
        if let Some(floors) = &self.floors {
            // Rounded up, but not by the float's own error: a tenth of 30 is 3.
            let kept = (terms.rate.capacity as f64 * floors[priority as usize] - 1e-6).ceil();
            charge.floor = (kept as u64).min(terms.rate.capacity.saturating_sub(1));
        }
        if let Some(key) = &self.readers.key {
            charge.key = key.of(request, stack.key_writer())?;
        }
        if let Some(cost) = &self.readers.cost {
            charge.cost = cost(request).min(MAX_COUNT + 1);
        }
        Ok(())
    }

    fn needs_only_a_key(&self) -> bool {
        let Readers { when, cost, .. } = &self.readers;
        when.is_empty() && cost.is_none() && self.chooser.is_fixed() && self.floors.is_none()
    }

    /// The keys that have async work to do.
    fn lookups(&self) -> impl Iterator<Item = &Key<R>> {
        self.readers.key.iter().chain(self.chooser.key()).filter(|key| !key.lookups.is_empty())
    }
}

impl<R: 'static> RatePolicy<R> {
    pub(crate) fn new(
        limits: Vec<Limit<R>>,
        Lineage { selector, predecessor }: Lineage<R>,
        site: Site,
        classifier: Option<Classify>,
        keys_are_given: bool,
    ) -> Result<Self, ConfigError> {
        require(
            (1..=MAX_LIMITS).contains(&limits.len()) || selector.is_some(),
            "there must be from 1 to 256 limits; add one with limit(Limit::new(name, quota))",
        )?;
        let (mut rules, mut accounts) = (Vec::new(), Vec::<Arc<LimitState>>::new());
        let old_accounts = predecessor.iter().flat_map(|stack| stack.accounts.iter().enumerate());
        let old: HashMap<_, _> = old_accounts
            .map(|(index, account)| (&*account.tag.name, (index, &**account)))
            .collect();
        let mut names = HashSet::new();
        for limit in limits {
            let name = limit.name.clone();
            let (rule, account) = require(
                names.insert(name.to_ascii_lowercase()),
                "two limits have this name, letter case aside; rename one",
            )
            .and_then(|()| {
                Rule::new(
                    limit,
                    keys_are_given,
                    Classifier::new(&site.clock, classifier.clone()),
                    old.get(&*name).map(|old| old.1),
                )
            })
            .map_err(|error| error.in_limit(&name))?;
            rules.push(rule);
            accounts.push(account);
        }
        let remote: Option<Box<dyn Remote>> = match site.store {
            #[cfg(feature = "redis")]
            Some(crate::RedisStore(link)) => {
                let old_remote = predecessor.as_ref().and_then(|stack| stack.remote.as_ref());
                let share = |account: &Arc<LimitState>| {
                    let old = old_remote
                        .zip(old.get(&*account.tag.name))
                        .map(|(remote, (index, _))| remote.shared_limit(*index));
                    SharedLimit::new(&link, account, &site.clock, old)
                };
                let limits = accounts.iter().map(share).collect::<Result<_, _>>()?;
                Some(Box::new(Shared::new(&link, limits, &site.clock)))
            }
            _ => None,
        };
        Ok(Self {
            looks_up: rules.iter().any(|rule| rule.lookups().next().is_some()),
            has_shadows: accounts.iter().any(|account| account.shadow),
            adapts: rules.iter().any(|rule| rule.adaptive.is_some()),
            is_metered: accounts.iter().any(|account| account.metered),
            counts_outcomes: rules.iter().any(|rule| rule.readers.counts.is_some()),
            stack: Arc::new(LimitSet { accounts: accounts.into(), clock: site.clock, remote }),
            rules: rules.into(),
            selector,
        })
    }

    /// The one limit, if it is in memory and each request just costs it 1.
    pub(crate) fn lone_limit(&self) -> Option<LoneLimit<'_, R>> {
        let ([account], [rule]) = (&*self.stack.accounts, &*self.rules) else { return None };
        let is_simple = rule.needs_only_a_key() && !self.looks_up && !self.counts_outcomes;
        let is_counted = !account.ledger.home().unlimited;
        (is_simple && is_counted && self.stack.remote.is_none() && self.selector.is_none())
            .then_some(LoneLimit {
                account,
                key: rule.readers.key.as_ref(),
                label: rule.label.as_ref(),
            })
    }

    /// Runs the async work of the limits that apply.
    pub(crate) async fn look_up(&self, request: &mut R) {
        for rule in &self.rules {
            if rule.applies(request) {
                let lookups: Vec<_> = rule.lookups().collect();
                for key in lookups {
                    key.look_up(request).await;
                }
            }
        }
    }

    #[inline]
    pub(crate) fn charges(
        &self,
        request: &R,
        given: Given,
        charges: &mut Charges,
    ) -> Result<(), Rejection> {
        let selected = self.selector.as_ref().map(|select| select(request));
        let count = selected.as_ref().map_or(self.rules.len(), SmallVec::len);
        charges.reserve(count);
        for index in 0..count {
            let limit = selected.as_ref().map_or(index as u32, |selected| selected[index]);
            let (rule, account) =
                (&self.rules[limit as usize], &self.stack.accounts[limit as usize]);
            if !rule.applies(request) {
                continue;
            }
            let last = charges.len();
            charges.push(Charge { limit, ..Charge::new(given.key, given.cost, None) });
            if let Err(miss) =
                rule.fill_in(&mut charges[last], &self.stack, account, request, given.priority)
            {
                charges.truncate(last);
                if let Some(rejection) = miss.rejection(&account.tag).filter(|_| !account.shadow) {
                    return Err(rejection);
                }
            }
        }
        Ok(())
    }

    /// The charges of a request that is not there yet, if no limit needs to see it.
    pub(crate) fn blind_charges(&self) -> Option<Charges> {
        let is_blind = |rule: &Rule<R>| rule.readers.key.is_none() && rule.needs_only_a_key();
        let charges = (0..).zip(&self.stack.accounts).filter_map(|(limit, account)| {
            let charge = Charge { limit, ..Charge::new(0, 1, account.quota.get()) };
            (!account.ledger.terms(&charge).unlimited).then_some(charge)
        });
        self.rules.iter().all(is_blind).then(|| charges.collect())
    }

    /// Times the request for each adaptive limit that it was charged to.
    pub(crate) fn stopwatches(&self, charges: &[Charge], now: u64) -> Vec<RequestTimer> {
        let adaptive =
            charges.iter().filter_map(|charge| self.rules[charge.limit as usize].adaptive.clone());
        adaptive.map(|quota| RequestTimer::start(quota, [0; 2], now)).collect()
    }

    /// Refunds the charges of limits that do not count `outcome`.
    pub(crate) fn refund_uncounted(&self, charges: &[Charge], outcome: Outcome) {
        for charge in charges {
            let counts = self.rules[charge.limit as usize].readers.counts.as_ref();
            if outcome.is_refused() || counts.is_some_and(|counts| !counts(outcome)) {
                self.stack.refund(charge, charge.cost);
            }
        }
    }

    #[inline]
    pub(crate) fn header_items<'a>(
        &'a self,
        charges: &'a [Charge],
    ) -> impl Iterator<Item = HeaderItem<'a>> {
        charges.iter().filter_map(|charge| {
            Some(HeaderItem {
                label: self.rules[charge.limit as usize].label.as_ref()?,
                terms: charge.terms.as_deref(),
                standing: charge.standing,
            })
        })
    }

    pub(crate) fn advise(&self, charges: &[Charge], refused: &R) {
        let keys = charges.iter().flat_map(|charge| &self.rules[charge.limit as usize].readers.key);
        keys.for_each(|key| key.advise(refused));
    }
}
