//! The bytes that go to the script and come back. `lua/operations.lua` is the other side.

use std::fmt::Write;
use std::hash::Hash;
use std::sync::Arc;

use ahash::AHashMap;
use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use crate::clock::FOREVER;
use crate::quota::{Alignment, Rate, Shape};
use crate::rate::algorithm::counter::{MAX_SPENT, QuotaStatus};

pub(super) const SCRIPT: &str = concat!(
    include_str!("lua/algorithms.lua"),
    include_str!("lua/state.lua"),
    include_str!("lua/operations.lua"),
);

/// Keys fall into this many hash tags: enough to spread over a cluster, and few enough that
/// a batch is a few calls and not one for each key.
const TAGS: u64 = 128;

/// The keys of one limit.
#[derive(Debug)]
pub(crate) struct Keyspace {
    pub(super) prefix: String,
    /// Spreads the limits without a key of different namespaces over a cluster.
    pub(super) salt: u64,
}

/// A key in Redis.
#[derive(Clone, Debug)]
pub(crate) struct RedisKey {
    pub(crate) space: Arc<Keyspace>,
    pub(crate) key: u64,
}

impl RedisKey {
    pub(crate) fn tag(&self) -> u64 {
        (self.key ^ self.space.salt) % TAGS
    }

    pub(super) fn id(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.space).addr(), self.key)
    }

    pub(super) fn text(&self) -> String {
        let mut text = String::with_capacity(self.space.prefix.len() + 24);
        text.extend([&self.space.prefix, ":{", itoa::Buffer::new().format(self.tag()), "}:"]);
        let _ = write!(text, "{:016x}", self.key);
        text
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OpKind {
    Decide = 1,
    Peek,
    Add,
    Refund,
    Restart,
    Lease,
    Permit,
}

/// What an operation asks of one key. The script says what `numbers` and `flag` mean to each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ask {
    pub(crate) rate: Rate,
    /// The time on a manual clock. Otherwise Redis uses its own.
    pub(crate) now: Option<u64>,
    pub(crate) amount: u64,
    pub(crate) numbers: [u64; 4],
    pub(crate) flag: bool,
}

/// Applies to all of its keys or to none. They must have one tag if Redis is a cluster.
#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub(crate) kind: OpKind,
    pub(crate) asks: SmallVec<[(RedisKey, Ask); 1]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplyCode {
    Fits,
    Waits,
    Limited,
    Banned,
    Foreign,
}

/// The answer for one key. Times are nanoseconds from the moment of the answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub(crate) code: ReplyCode,
    /// How many equal requests passed, or how much was leased.
    pub(crate) granted: u64,
    /// The turn, or when to try again.
    pub(crate) after: u64,
    /// For permits, `remaining` is what all nodes hold.
    pub(crate) standing: QuotaStatus,
    /// `fresh_at` in Redis's own microseconds, by which a refund finds its charge.
    pub(crate) receipt: u64,
    /// All that any node has charged to the key.
    pub(crate) total: u64,
}

pub(crate) type Records = SmallVec<[Record; 1]>;

pub(crate) fn micros(nanos: u64) -> u64 {
    nanos.div_ceil(1_000)
}

/// Numbers things from 1 in order of first appearance, as Lua counts.
struct Numbering<T> {
    numbers: AHashMap<T, u16>,
    /// Mostly the next is the same, and then needs no hashing.
    last: Option<(T, u16)>,
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    fn with_capacity(capacity: usize) -> Self {
        Self { numbers: AHashMap::with_capacity(capacity), last: None }
    }

    fn of(&mut self, thing: &T, if_new: impl FnOnce()) -> u16 {
        if let Some((_, number)) = self.last.as_ref().filter(|(last, _)| last == thing) {
            return *number;
        }
        let next = self.numbers.len() as u16 + 1;
        let number = *self.numbers.entry(*thing).or_insert_with(|| (if_new(), next).1);
        self.last = Some((*thing, number));
        number
    }
}

/// Where an operation's answer is: its records, and which of the merged requests it is.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    first_record: usize,
    rank: u64,
}

/// One call of the script in the making.
pub(super) struct Call {
    pub(super) keys: Vec<String>,
    key_numbers: Numbering<(usize, u64)>,
    asks: Vec<u8>,
    ask_numbers: Numbering<Ask>,
    operations: Vec<u8>,
    records: usize,
    /// Each distinct decision so far: where its count is in `operations`, and its last seat.
    decisions: AHashMap<SmallVec<[u16; 4]>, (usize, Seat)>,
}

impl Call {
    pub(super) fn new(operations: usize) -> Self {
        Self {
            keys: Vec::new(),
            key_numbers: Numbering::with_capacity(operations),
            asks: Vec::new(),
            ask_numbers: Numbering::with_capacity(1),
            operations: Vec::new(),
            records: 0,
            decisions: AHashMap::with_capacity(operations),
        }
    }

    pub(super) fn push(&mut self, operation: &Operation) -> Seat {
        let mut numbers = SmallVec::new();
        for (name, ask) in &operation.asks {
            numbers.push(self.key_numbers.of(&name.id(), || self.keys.push(name.text())));
            numbers.push(self.ask_numbers.of(ask, || write_ask(&mut self.asks, ask)));
        }
        // Each waiter needs a turn of its own, and no decision may move ahead of an adjustment.
        let merges =
            operation.kind == OpKind::Decide && operation.asks.iter().all(|(_, ask)| !ask.flag);
        if !merges {
            self.decisions.clear();
        } else if let Some((at, seat)) = self.decisions.get_mut(&numbers) {
            seat.rank += 1;
            self.operations[*at..*at + 2].copy_from_slice(&(seat.rank as u16 + 1).to_le_bytes());
            return *seat;
        }
        let seat = Seat { first_record: self.records, rank: 0 };
        self.records += operation.asks.len();
        self.operations.put_u8(operation.kind as u8);
        let count_at = self.operations.len();
        for number in [1, operation.asks.len() as u16].iter().chain(&numbers) {
            self.operations.put_u16_le(*number);
        }
        if merges {
            self.decisions.insert(numbers, (count_at, seat));
        }
        seat
    }

    /// A `deadline` or `serial` of zero is none.
    pub(super) fn input(&self, deadline: u64, node: u64, serial: u64) -> Vec<u8> {
        let mut input = Vec::with_capacity(26 + self.asks.len() + self.operations.len());
        [deadline, node, serial].into_iter().for_each(|number| input.put_f64_le(number as f64));
        input.put_u16_le(self.ask_numbers.numbers.len() as u16);
        input.put_slice(&self.asks);
        input.put_slice(&self.operations);
        input
    }

    /// Redis's time in microseconds, and the records if the call ran and they can be read.
    pub(super) fn read(&self, mut reply: &[u8]) -> Option<(u64, Option<Vec<Record>>)> {
        let time = reply.try_get_f64_le().ok()? as u64;
        Some((time, (0..self.records).map(|_| read_record(&mut reply)).collect()))
    }
}

impl Seat {
    /// The operation's own view of the records, which are those after all merged requests.
    pub(super) fn answer(self, operation: &Operation, records: &[Record]) -> Records {
        let shared = records[self.first_record..].iter().zip(&operation.asks);
        let own = |(record, (_, ask)): (&Record, &(RedisKey, Ask))| {
            let mut record = *record;
            if operation.kind != OpKind::Decide {
                return record;
            }
            let later = record.granted.checked_sub(self.rank + 1);
            record.granted = later.is_some().into();
            if later.is_some() && !ask.flag && record.code != ReplyCode::Foreign {
                record.code = ReplyCode::Fits;
            }
            let spent_later = later.unwrap_or(0).saturating_mul(ask.amount).min(MAX_SPENT);
            if spent_later > 0 {
                let standing = &mut record.standing;
                if ask.rate.shape == Shape::Bucket {
                    let refill = u128::from(spent_later) * u128::from(ask.rate.period)
                        / u128::from(ask.rate.count);
                    let refill = refill.min(standing.fresh_at.into()) as u64;
                    standing.fresh_at -= refill;
                    record.receipt = record.receipt.saturating_sub(refill / 1_000);
                }
                standing.remaining += spent_later;
                standing.renews_at = standing.fresh_at;
            }
            record
        };
        let mut records = Records::new();
        shared.for_each(|shared| records.push(own(shared)));
        records
    }
}

fn write_ask(bytes: &mut Vec<u8>, ask: &Ask) {
    let Rate { count, period, capacity, shape } = ask.rate;
    let (shape, detail) = match shape {
        Shape::Bucket => (1, 0.0),
        Shape::Log { slot } => (2, (slot / 1_000) as f64),
        Shape::Window(Alignment::FirstRequest) => (3, 0.0),
        Shape::Window(Alignment::Clock { offset }) => (4, f64::from(offset) * 60e6),
        Shape::Window(Alignment::Month { offset, day }) => (100 + day, f64::from(offset) * 60e6),
    };
    bytes.put_slice(&[b'W', b'1', shape]);
    let now = ask.now.map_or(-1.0, |now| (now / 1_000) as f64);
    let rate = [count as f64, period as f64 / 1e3, capacity as f64, detail];
    let numbers =
        [ask.amount.min(MAX_SPENT)].into_iter().chain(ask.numbers).map(|number| number as f64);
    rate.into_iter().chain([now]).chain(numbers).for_each(|number| bytes.put_f64_le(number));
    bytes.put_u8(ask.flag.into());
}

fn read_record(reply: &mut &[u8]) -> Option<Record> {
    let codes = [
        ReplyCode::Fits,
        ReplyCode::Waits,
        ReplyCode::Limited,
        ReplyCode::Banned,
        ReplyCode::Foreign,
    ];
    let code = *codes.get(usize::from(reply.try_get_u8().ok()?))?;
    // The cast saturates, and makes 0 of NaN.
    let mut number = || Some((reply.try_get_f64_le().ok()? as u64).min(MAX_SPENT));
    let (granted, at, remaining) = (number()?, number()?, number()?);
    let (receipt, renews_at, total, now) = (number()?, number()?, number()?, number()?);
    let after = |time: u64| time.saturating_sub(now).saturating_mul(1_000).min(FOREVER);
    let standing = QuotaStatus { remaining, fresh_at: after(receipt), renews_at: after(renews_at) };
    Some(Record { code, granted, after: after(at), standing, receipt, total })
}
