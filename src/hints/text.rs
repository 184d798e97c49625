//! Hints written out as one string, and read back.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use serde::{Deserialize, Serialize};

use super::{JoinHint, Marker, Message};

/// Sets our strings apart from any other. JSON follows it.
const PREFIX: &str = "join_hints ";

/// `None` if some marker has no written form.
pub(super) fn write(markers: &[Marker]) -> Option<String> {
    let written = markers.iter().map(|marker| Some((&marker.text, Written::of(&marker.message)?)));
    let json = serde_json::to_string(&written.collect::<Option<Vec<_>>>()?).ok()?;
    // `plan_to_sql` leaves a quote unescaped if it follows a backslash or another quote.
    Some(format!("{PREFIX}{}", json.replace('\'', "\\u0027")))
}

/// `None` unless the value is a string from [`write`].
pub(super) fn read(value: &ScalarValue) -> Option<Vec<Marker>> {
    let json = value.try_as_str()??.strip_prefix(PREFIX)?;
    let written: Vec<(String, Written)> = serde_json::from_str(json).ok()?;
    written.into_iter().map(|(text, written)| written.into_marker(text)).collect()
}

#[derive(Serialize, Deserialize)]
enum Written {
    Broadcast,
    Merge,
    ShuffleHash,
    ShuffleReplicateNl,
    NoBroadcast,
    Skew { columns: Vec<String>, keys: Vec<Vec<Value>> },
    Ignored(String),
}

impl Written {
    fn of(message: &Message) -> Option<Self> {
        let hint = match message {
            Message::Hint(hint, _) => hint,
            Message::Ignored(why) => return Some(Self::Ignored(why.clone())),
            Message::Keys(_) | Message::Measured(_) => return None,
        };
        Some(match hint {
            JoinHint::Broadcast => Self::Broadcast,
            JoinHint::Merge => Self::Merge,
            JoinHint::ShuffleHash => Self::ShuffleHash,
            JoinHint::ShuffleReplicateNl => Self::ShuffleReplicateNl,
            JoinHint::NoBroadcast => Self::NoBroadcast,
            JoinHint::Skew { columns, keys } => {
                Self::Skew { columns: columns.clone(), keys: convert(keys, Value::of)? }
            }
        })
    }

    fn into_marker(self, text: String) -> Option<Marker> {
        let hint = match self {
            Self::Broadcast => JoinHint::Broadcast,
            Self::Merge => JoinHint::Merge,
            Self::ShuffleHash => JoinHint::ShuffleHash,
            Self::ShuffleReplicateNl => JoinHint::ShuffleReplicateNl,
            Self::NoBroadcast => JoinHint::NoBroadcast,
            Self::Skew { columns, keys } => JoinHint::Skew { columns, keys: convert(&keys, Value::scalar)? },
            Self::Ignored(why) => return Some(Marker::new(Message::Ignored(why), text)),
        };
        Marker::hint(hint, text).ok()
    }
}

fn convert<A, B>(keys: &[Vec<A>], value: fn(&A) -> Option<B>) -> Option<Vec<Vec<B>>> {
    keys.iter().map(|key| key.iter().map(value).collect()).collect()
}

/// One value of a hot key: the name of its type, and its content unless it is NULL.
#[derive(Serialize, Deserialize)]
struct Value(String, Option<Content>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Content {
    Text(String),
    Bytes(Vec<u8>),
}

impl Value {
    /// `None` if the value would not be read back the same, as a struct would not.
    fn of(scalar: &ScalarValue) -> Option<Self> {
        let content = match scalar {
            _ if scalar.is_null() => None,
            ScalarValue::Binary(bytes)
            | ScalarValue::LargeBinary(bytes)
            | ScalarValue::BinaryView(bytes)
            | ScalarValue::FixedSizeBinary(_, bytes) => bytes.clone().map(Content::Bytes),
            _ => Some(Content::Text(scalar.cast_to(&DataType::Utf8).ok()?.to_string())),
        };
        let value = Self(scalar.data_type().to_string(), content);
        (value.scalar()? == *scalar).then_some(value)
    }

    fn scalar(&self) -> Option<ScalarValue> {
        let Self(data_type, content) = self;
        let untyped = match content {
            None => ScalarValue::Null,
            Some(Content::Text(text)) => ScalarValue::from(text.as_str()),
            Some(Content::Bytes(bytes)) => ScalarValue::Binary(Some(bytes.clone())),
        };
        untyped.cast_to(&data_type.parse().ok()?).ok()
    }
}
