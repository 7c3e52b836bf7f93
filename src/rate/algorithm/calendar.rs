//! The Gregorian calendar, as far as monthly windows need it. Days count from 1 January 1970.

/// The days from 1 March of the year 0 to 1 January 1970.
const DAYS_BEFORE_1970: i64 = 719_468;

/// The calendar repeats every 400 years.
const DAYS_IN_A_CYCLE: i64 = 146_097;
const MONTHS_IN_A_CYCLE: i64 = 400 * 12;

/// The day on which a month starts. Months count from March of the year 0, so that a leap day is
/// the last day of its year.
fn first_day(month: i64) -> i64 {
    let (year, month_of_year) = (month / 12, month % 12);
    let leap_days = year / 4 - year / 100 + year / 400;
    // From March on, every five months have 153 days.
    365 * year + leap_days + (153 * month_of_year + 2) / 5 - DAYS_BEFORE_1970
}

/// The first day after `today` that is `billing_day` of its month, or the last day of a month that
/// is too short to have it.
pub(super) fn next_billing_day(today: i64, billing_day: u8) -> i64 {
    // The estimate is at most one month off, so the search starts one month earlier.
    let mut month = (today + DAYS_BEFORE_1970) * MONTHS_IN_A_CYCLE / DAYS_IN_A_CYCLE - 1;
    loop {
        let day = (first_day(month) + i64::from(billing_day)).min(first_day(month + 1)) - 1;
        if day > today {
            return day;
        }
        month += 1;
    }
}
