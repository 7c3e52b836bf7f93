//! A key's usage in 16 bytes: inline if it is a small counter under the limit's own quota.

use super::key_state::KeyState;
use crate::quota::{Rate, Shape};
use crate::rate::algorithm::bucket::Bucket;
use crate::rate::algorithm::counter::{Count, Counter, QuotaStatus};
use crate::rate::algorithm::window::Window;

#[derive(Debug)]
pub(super) enum Cell {
    /// The bits of a counter under the `home` rate that every method is given.
    Inline {
        high: u32,
        low: u64,
    },
    Boxed(Box<KeyState>),
}

const _: () = assert!(size_of::<Cell>() <= 16);

impl Default for Cell {
    fn default() -> Self {
        Self::Inline { high: 0, low: 0 }
    }
}

#[inline]
fn join(high: u32, low: u64) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}

#[inline]
fn split(bits: u128) -> Option<(u32, u64)> {
    Some((u32::try_from(bits >> 64).ok()?, bits as u64))
}

#[inline(always)]
fn charge_if_it_fits(
    counter: &mut impl Count,
    rate: &Rate,
    now: u64,
    cost: u64,
) -> Option<QuotaStatus> {
    if !counter.fits(rate, now, cost) {
        return None;
    }
    counter.charge(rate, now, cost);
    Some(counter.standing(rate, now))
}

impl Cell {
    #[inline]
    pub(super) fn new(usage: KeyState, home: &Rate, now: u64) -> Self {
        Self::inline(&usage, home, now).unwrap_or_else(|| Self::Boxed(Box::new(usage)))
    }

    #[inline]
    fn inline(usage: &KeyState, home: &Rate, now: u64) -> Option<Self> {
        let (high, low) = split(usage.counter.to_bits()?)?;
        (usage.rate == *home && usage.is_plain(now)).then_some(Self::Inline { high, low })
    }

    #[inline]
    pub(super) fn read<T>(&self, home: &Rate, read: impl FnOnce(&KeyState) -> T) -> T {
        match *self {
            Self::Inline { high, low } => {
                read(&KeyState::new(*home, Counter::from_bits(home, join(high, low))))
            }
            Self::Boxed(ref usage) => read(usage),
        }
    }

    #[inline]
    pub(super) fn edit<T>(
        &mut self,
        home: &Rate,
        now: u64,
        edit: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        let mut unpacked = None;
        let usage = match self {
            Self::Inline { high, low } => {
                unpacked.insert(KeyState::new(*home, Counter::from_bits(home, join(*high, *low))))
            }
            Self::Boxed(usage) => usage,
        };
        let result = edit(usage);
        if let Some(inline) = Self::inline(usage, home, now) {
            *self = inline;
        } else if let Some(usage) = unpacked {
            *self = Self::Boxed(Box::new(usage));
        }
        result
    }

    /// Charges in place, in the common case that only the counter has a say and `cost` fits.
    /// `None` changes nothing and leaves the decision to [`KeyState::judge`].
    #[inline(always)]
    pub(super) fn try_charge(&mut self, home: &Rate, now: u64, cost: u64) -> Option<QuotaStatus> {
        match self {
            Self::Inline { high, low } => {
                let (standing, bits) = match home.shape {
                    Shape::Bucket => {
                        let mut bucket = Bucket(join(*high, *low));
                        (charge_if_it_fits(&mut bucket, home, now, cost)?, bucket.0)
                    }
                    Shape::Window(_) => {
                        let mut window = Window::from_bits(join(*high, *low));
                        (charge_if_it_fits(&mut window, home, now, cost)?, window.to_bits())
                    }
                    Shape::Log { .. } => return None,
                };
                (*high, *low) = split(bits)?;
                Some(standing)
            }
            Self::Boxed(usage) => Self::try_charge_boxed(usage, home, now, cost),
        }
    }

    /// What [`Cell::try_charge`] would make of an inline cell.
    #[inline(always)]
    pub(super) fn if_charged(
        &self,
        home: &Rate,
        now: u64,
        cost: u64,
    ) -> Option<(Self, QuotaStatus)> {
        let Self::Inline { high, low } = *self else { return None };
        let mut copy = Self::Inline { high, low };
        copy.try_charge(home, now, cost).map(|standing| (copy, standing))
    }

    fn try_charge_boxed(
        usage: &mut KeyState,
        home: &Rate,
        now: u64,
        cost: u64,
    ) -> Option<QuotaStatus> {
        let plain = usage.rate == *home && usage.is_plain(now);
        match &mut usage.counter {
            Counter::Log(log) if plain => charge_if_it_fits(log, home, now, cost),
            _ => None,
        }
    }
}
