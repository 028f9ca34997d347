//! Subject syntax and wildcard matching.

/// Whether `subject` is valid for publishing: at most 255 bytes, without wildcards, whitespace or empty tokens.
pub(crate) fn is_literal_subject(subject: &str) -> bool {
    let is_literal_token = |token: &str| !["", "*", ">"].contains(&token);
    subject.len() <= 255
        && subject.split('.').all(is_literal_token)
        && !subject.contains(is_whitespace_or_control)
}

pub(crate) fn is_whitespace_or_control(c: char) -> bool {
    c.is_whitespace() || c.is_control()
}

/// Whether `filter`, which may contain wildcards, matches `subject`.
pub(crate) fn matches_subject(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for expected in filter.split('.') {
        match tokens.next() {
            Some(_) if expected == ">" => return true,
            Some(token) if expected == "*" || expected == token => {}
            _ => return false,
        }
    }
    tokens.next().is_none()
}

/// Whether `filter` can match a subject that a transform produces from its destination `pattern`. Only the tokens
/// before the first wildcard or mapping function are compared, since either can expand to several tokens.
pub(crate) fn may_match_pattern(filter: &str, pattern: &str) -> bool {
    let mut filter_tokens = filter.split('.');
    for token in pattern.split('.') {
        let is_variable = [">", "*"].contains(&token) || token.starts_with('$') || token.contains("{{");
        match filter_tokens.next() {
            Some(expected) if expected == ">" || is_variable => return true,
            Some(expected) if expected == "*" || expected == token => {}
            _ => return false,
        }
    }
    filter_tokens.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_whole_tokens() {
        for filter in ["a.b", "a.*", "*.b", "a.>", ">"] {
            assert!(matches_subject(filter, "a.b"), "{filter}");
        }
        for filter in ["a", "*", "a.b.>", "a.b.c", "a.bc"] {
            assert!(!matches_subject(filter, "a.b"), "{filter}");
        }
    }
}
