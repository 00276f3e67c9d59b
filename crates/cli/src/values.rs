//! Parsers for the values of flags.

/// Seconds, or a number with `s`, `m`, `h` or `d`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
    let with_unit = units.iter().find_map(|&(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (number, scale) = with_unit.unwrap_or((text, 1));
    let seconds = number.parse::<u32>().ok().and_then(|number| number.checked_mul(scale));
    seconds.ok_or_else(|| "expected a duration such as 90, 15m, 2h or 1d".into())
}

/// A time with its zone, or a duration before now.
pub fn time(text: &str) -> Result<jiff::Timestamp, String> {
    let ago =
        |seconds: u32| jiff::Timestamp::now() - std::time::Duration::from_secs(seconds.into());
    // A bare number could as well be meant as Unix time.
    let past = seconds(text).ok().filter(|_| text.ends_with(char::is_alphabetic)).map(ago);
    let expected = "expected a time such as 2026-01-31T12:00:00Z, or a duration such as 15m or 2h";
    past.or_else(|| text.parse().ok()).ok_or_else(|| expected.into())
}

pub fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|it: &f64| it.is_finite())
        .ok_or("expected a number such as 1 or -0.25")
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("expected KEY=VALUE".into()),
    }
}

/// A pair, or the name of one of our own variables.
pub fn variable(text: &str) -> Result<(String, String), String> {
    if text.contains('=') {
        return pair(text);
    }
    let value = std::env::var(text).map_err(|error| format!("no value is given, and {error}"))?;
    Ok((text.into(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        assert_eq!(["0", "90s", "2m", "1d"].map(seconds), [Ok(0), Ok(90), Ok(120), Ok(86_400)]);
        for bad in ["", "m", "-1", "1.5h", "5ms", "4000000000d"] {
            assert_eq!(seconds(bad).ok(), None, "{bad}");
        }
    }

    #[test]
    fn a_value_may_hold_an_equals_sign() {
        assert_eq!(variable("A=b=c"), Ok(("A".into(), "b=c".into())));
        assert_eq!(pair("=b").ok(), None);
    }
}
