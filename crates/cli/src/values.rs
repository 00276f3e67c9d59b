//! Parsers for the values of flags.

/// Seconds, or a number with `s`, `m`, `h` or `d`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];
    let with_unit = units.iter().find_map(|&(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (number, scale) = with_unit.unwrap_or((text, 1));
    let seconds = number.parse::<u32>().ok().and_then(|number| number.checked_mul(scale));
    seconds.ok_or_else(|| "expected a duration such as 90, 15m, 2h or 1d".into())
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
