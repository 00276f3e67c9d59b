//! Modes as `chmod` takes them, with a umask of 0.

const OPERATORS: [char; 3] = ['+', '-', '='];

/// The mode that `text` gives a file whose mode is `mode`. Absent if `text` is not a mode.
pub(crate) fn apply(text: &str, mut mode: u32, is_folder: bool) -> Option<u32> {
    if let Ok(octal) = u32::from_str_radix(text, 8) {
        return (octal <= 0o7777).then_some(octal);
    }
    let is_searchable = is_folder || mode & 0o111 != 0;
    for clause in text.split(',') {
        let (who, actions) = clause.split_at(clause.find(OPERATORS)?);
        let class = |letter| match letter {
            'u' => Some(0o4700),
            'g' => Some(0o2070),
            'o' => Some(0o1007),
            'a' => Some(0o7777),
            _ => None,
        };
        let who = if who.is_empty() { "a" } else { who };
        let mask: u32 = who.chars().try_fold(0, |mask, letter| Some(mask | class(letter)?))?;
        for (operator, letters) in actions.matches(OPERATORS).zip(actions.split(OPERATORS).skip(1))
        {
            let permission = |letter| match letter {
                'r' => Some(0o444),
                'w' => Some(0o222),
                'x' => Some(0o111),
                'X' => Some(if is_searchable { 0o111 } else { 0 }),
                's' => Some(0o6000),
                't' => Some(0o1000),
                'u' => Some((mode >> 6 & 7) * 0o111),
                'g' => Some((mode >> 3 & 7) * 0o111),
                'o' => Some((mode & 7) * 0o111),
                _ => None,
            };
            let bits =
                mask & letters.chars().try_fold(0, |bits, it| Some(bits | permission(it)?))?;
            mode = match operator {
                "+" => mode | bits,
                "-" => mode & !bits,
                _ => mode & !mask | bits,
            };
        }
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_are_octal_or_symbolic() {
        for (text, file, folder) in [
            ("0755", 0o755, 0o755),
            ("+x", 0o751, 0o751),
            ("u=rwX,go=rX", 0o644, 0o755),
            ("g=u-w,o+t,u+s", 0o5640, 0o5640),
            ("a=", 0, 0),
        ] {
            assert_eq!([false, true].map(|it| apply(text, 0o640, it)), [Some(file), Some(folder)]);
        }
        for text in ["", "x", "888", "17777", "u+q", "z+x", "u+x,"] {
            assert_eq!(apply(text, 0, false), None, "{text}");
        }
    }
}
