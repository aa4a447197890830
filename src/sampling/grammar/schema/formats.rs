//! The string formats, as patterns. Each allows only valid strings, and leaves out forms that common parsers refuse,
//! such as leap seconds and the year 0.

const DATE: &str = concat!(
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-",
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
const CLOCK_DURATION: &str = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)";
const HEX: &str = "[0-9a-fA-F]";
const LABEL: &str = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const POINTER: &str = "(?:/(?:[^~/]|~[01])*)*";

/// Formats that say how a string is used, and allow any.
const ANNOTATIONS: [&str; 6] = ["password", "binary", "path", "text", "textarea", "unknown"];
/// Zod's names for checks that it also writes as a `pattern`.
const NAMES_OF_PATTERNS: &str = "starts_with ends_with includes lowercase uppercase emoji nanoid cuid cuid2 ulid xid \
                                 ksuid e164 mac hex cidrv4 cidrv6 currency_code template_literal";

/// Whether the format adds nothing to the rest of its schema.
pub fn is_annotation(format: &str, has_pattern: bool) -> bool {
    let is_hash = format.starts_with("sha") || format.starts_with("md5_");
    ANNOTATIONS.contains(&format) || has_pattern && (is_hash || NAMES_OF_PATTERNS.split(' ').any(|name| name == format))
}

/// The longest string of the format, where its pattern does not limit that.
pub fn max_length(format: &str) -> usize {
    if format.ends_with("hostname") { 253 } else { usize::MAX }
}

pub fn pattern(format: &str) -> Option<String> {
    Some(format!("^(?:{})$", body(format)?))
}

fn body(format: &str) -> Option<String> {
    let either =
        |suffix: &str| Some(format!("{}|{}", body(&format!("ipv4{suffix}"))?, body(&format!("ipv6{suffix}"))?));
    let uri_char = |more: &str| format!(r"(?:[\w.~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let uri_end = || format!(r"(?:\?{0}*)?(?:#{0}*)?", uri_char(":@/?"));
    Some(match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            format!(r"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{CLOCK_DURATION})?|{CLOCK_DURATION}|\d+W)")
        }
        "email" | "idn-email" => address(),
        "name-email" => format!(r"{0}|\w+(?: \w+)* <{0}>", address()),
        "hostname" | "idn-hostname" => format!(r"{LABEL}(?:\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(?:\.{OCTET}){{3}}"),
        "ipv6" => {
            let groups = |counts: String| format!("{HEX}{{1,4}}(?::{HEX}{{1,4}}){{{counts}}}");
            let at_most =
                |count: usize| count.checked_sub(1).map(|more| format!("(?:{})?", groups(format!("0,{more}"))));
            let shortened = (0..8_usize).map(|before| {
                let start = before.checked_sub(1).map(|more| groups(more.to_string()));
                format!("|{}::{}", start.unwrap_or_default(), at_most(7 - before).unwrap_or_default())
            });
            format!("(?:{}{})", groups("7".into()), String::from_iter(shortened))
        }
        "ipv4interface" => format!(r"{}(?:/(?:3[0-2]|[12]?\d))?", body("ipv4")?),
        "ipv6interface" => format!(r"{}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?", body("ipv6")?),
        "ipvanyaddress" => either("")?,
        "ipvanyinterface" => either("interface")?,
        "uuid" => format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            format!("{HEX}{{8}}-{HEX}{{4}}-{}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}", &format[4..])
        }
        "uri" | "iri" | "url" => {
            let (host, segment) = (format!(r"(?:{}*|\[{}\])", uri_char(""), body("ipv6")?), uri_char(":@"));
            let authority = format!(r"//(?:{}*@)?{host}(?::\d*)?", uri_char(":"));
            let path = format!("(?:/{segment}*)*");
            format!("[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}{path}|/?(?:{segment}+{path})?){}", uri_end())
        }
        "uri-reference" | "iri-reference" => {
            format!("{}|/?(?:{}+(?:/{}*)*)?{}", body("uri")?, uri_char("@"), uri_char(":@"), uri_end())
        }
        "json-pointer" => POINTER.into(),
        "relative-json-pointer" => format!(r"(?:0|[1-9]\d*)(?:#|{POINTER})"),
        "base64" | "byte" => base64("+/", ""),
        // Python needs the padding that Zod refuses, and Zod says so with a pattern.
        "base64url" => base64("_-", "?"),
        "fraction" => r"-?\d+(?:/[1-9]\d*|\.\d+)?".into(),
        _ => return None,
    })
}

/// Each part has a bound of its own, so that the name has at most 64 characters and the whole at most 254. With
/// limits on those sums, llguidance could not join the format with a pattern.
fn address() -> String {
    let atom = |most: usize| format!(r"[\w!#$%&'*+/=?^`{{|}}~-]{{1,{most}}}");
    let names = (1..=5).map(|count| vec![atom(65 / count - 1); count].join(r"\."));
    let label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?";
    format!(r"(?:{})@(?:{label}\.){{1,4}}[a-zA-Z]{{2,24}}", Vec::from_iter(names).join("|"))
}

fn base64(last_digits: &str, padding_count: &str) -> String {
    let digit = format!("[A-Za-z0-9{last_digits}]");
    format!("(?:{digit}{{4}})*(?:{digit}[AQgw](?:==){padding_count}|{digit}{{2}}[AEIMQUYcgkosw048]={padding_count})?")
}
