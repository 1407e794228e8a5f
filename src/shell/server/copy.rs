//! `COPY … FROM STDIN` and `COPY … TO STDOUT`, in text, CSV and binary.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::StreamExt;
use pgwire::api::Type;
use pgwire::messages::copy::{CopyData, CopyDone, CopyInResponse, CopyOutResponse};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use runfold::{ClientCopy, unless_cancelled};

use super::connection::Connection;
use super::parameters::Value;
use super::rows::{Rows, wire_type};
use super::statement::{Reply, is_query, verb};
use super::wire::{Failure, NOT_SUPPORTED, OVER_LIMIT, PROTOCOL_VIOLATION, Result};

/// The signature, no flags, and no extension.
const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const BINARY_END: i16 = -1;
const BAD_COPY: &str = "22P04";
/// Clients often send a message for each row. They are passed on in lots of this size.
const LOT_BYTES: usize = 1 << 17;
const MAX_ROW_BYTES: usize = 64 << 20;

fn option<'a>(copy: &'a ClientCopy, name: &str) -> Option<&'a str> {
    copy.options.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_deref().unwrap_or("true"))
}

fn is_format(copy: &ClientCopy, format: &str) -> bool {
    option(copy, "format").unwrap_or("text").eq_ignore_ascii_case(format)
}

/// Takes one field of a row as the protocol lays it out. The outer `None` means that it is cut short.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    usize::try_from(bytes.try_get_i32().ok()?).map_or(Some(None), |length| bytes.split_off(..length).map(Some))
}

/// How rows are spelled in text or CSV.
struct Spelling<'a> {
    is_csv: bool,
    delimiter: u8,
    null: &'a str,
}

impl<'a> Spelling<'a> {
    const TEXT: Self = Self { is_csv: false, delimiter: b'\t', null: "\\N" };

    fn of(copy: &'a ClientCopy) -> Result<Self> {
        let is_known = |name: &str| ["format", "delimiter", "null", "header"].contains(&name);
        if !copy.options.iter().all(|(name, _)| is_known(name))
            || !["text", "csv", "binary"].iter().any(|it| is_format(copy, it))
        {
            return Err(Failure::new(
                NOT_SUPPORTED,
                "COPY TO STDOUT takes FORMAT text, csv or binary, DELIMITER, NULL and HEADER",
            ));
        }
        let default =
            if is_format(copy, "csv") { Self { is_csv: true, delimiter: b',', null: "" } } else { Self::TEXT };
        let delimiter = match option(copy, "delimiter").map(str::as_bytes) {
            None => default.delimiter,
            Some([only]) if !only.is_ascii_alphanumeric() && !b"\r\n\\\".".contains(only) => *only,
            Some(_) => {
                return Err(Failure::new(NOT_SUPPORTED, "the delimiter must be one character of punctuation or space"));
            }
        };
        Ok(Self { delimiter, null: option(copy, "null").unwrap_or(default.null), ..default })
    }

    fn put_row<'b>(&self, out: &mut BytesMut, fields: impl Iterator<Item = Option<&'b [u8]>>) {
        for (at, field) in fields.enumerate() {
            out.extend((at > 0).then_some(self.delimiter));
            match field {
                None => out.put_slice(self.null.as_bytes()),
                Some(text) if self.is_csv => {
                    let is_special = |byte: &u8| *byte == self.delimiter || b"\"\r\n".contains(byte);
                    let quote =
                        (text == self.null.as_bytes() || text == b"\\." || text.iter().any(is_special)).then_some(b'"');
                    let doubled =
                        text.iter().flat_map(|byte| std::iter::repeat_n(*byte, 1 + usize::from(*byte == b'"')));
                    out.extend(quote.into_iter().chain(doubled).chain(quote));
                }
                Some(text) => text.iter().for_each(|byte| match byte {
                    b'\n' => out.put_slice(b"\\n"),
                    b'\r' => out.put_slice(b"\\r"),
                    b'\t' => out.put_slice(b"\\t"),
                    _ if *byte == b'\\' || *byte == self.delimiter => out.put_slice(&[b'\\', *byte]),
                    _ => out.put_u8(*byte),
                }),
            }
        }
        out.put_u8(b'\n');
    }
}

/// Turns binary rows into text ones, which the library reads.
struct BinaryRows {
    types: Vec<Type>,
    waiting: BytesMut,
    has_begun: bool,
}

fn text_of(value: Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::Text(text) => Some(text),
        Value::List(items) => Some(serde_json::Value::from_iter(items.into_iter().map(text_of)).to_string()),
    }
}

impl BinaryRows {
    fn convert(&mut self, more: &[u8], out: &mut BytesMut) -> Result {
        self.waiting.put_slice(more);
        if !self.has_begun && self.waiting.len() >= BINARY_HEADER.len() {
            if self.waiting.split_to(BINARY_HEADER.len()) != BINARY_HEADER {
                return Err(Failure::new(BAD_COPY, "the data does not start as binary COPY does"));
            }
            self.has_begun = true;
        }
        while let (true, [high, low, rest @ ..]) = (self.has_begun, &self.waiting[..]) {
            let (count, mut rest) = (i16::from_be_bytes([*high, *low]), rest);
            if count != BINARY_END {
                if count as usize != self.types.len() {
                    return Err(Failure::new(BAD_COPY, format!("a row has {count} fields, not {}", self.types.len())));
                }
                let Some(fields) = (0..count).map(|_| take_field(&mut rest)).collect::<Option<Vec<_>>>() else { break };
                let text = |(field, of)| {
                    let value = Value::read(field, of, true);
                    value
                        .map(text_of)
                        .map_err(|problem| Failure::new(BAD_COPY, format!("a field is not a valid {of}: {problem}")))
                };
                let texts = fields.into_iter().zip(&self.types).map(text).collect::<Result<Vec<_>>>()?;
                Spelling::TEXT.put_row(out, texts.iter().map(|text| text.as_deref().map(str::as_bytes)));
            }
            let taken = self.waiting.len() - rest.len();
            self.waiting.advance(taken);
        }
        if self.waiting.len() > MAX_ROW_BYTES {
            return Err(Failure::new(OVER_LIMIT, format!("a row is over the limit of {} MiB", MAX_ROW_BYTES >> 20)));
        }
        Ok(())
    }
}

impl Connection {
    pub async fn copy_in(&mut self, copy: &ClientCopy, sql: &str) -> Result<Reply> {
        let (is_binary, columns) = (is_format(copy, "binary"), self.session.describe(&copy.query).await?.columns);
        let types: Vec<_> =
            columns.iter().flat_map(|all| all.fields()).map(|field| wire_type(field.data_type())).collect();
        let begin = CopyInResponse::new(is_binary.into(), types.len() as i16, vec![is_binary.into(); types.len()]);
        self.wire.send(Backend::CopyInResponse(begin)).await?;
        self.wire.flush().await?;

        // The rows end only when the client says so. If it just goes, the load sees an error.
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Option<Bytes>>(4);
        let lots = futures::stream::poll_fn(move |task| {
            receiver
                .poll_recv(task)
                .map(|lot| lot.map_or(Some(Err(std::io::Error::other("the COPY was abandoned"))), |lot| lot.map(Ok)))
        });
        let (session, cancelled) = (self.session.clone(), self.cancelled());
        let loading =
            async { Ok(session.copy_in(if is_binary { &copy.head } else { sql }, lots.fuse().boxed()).await?) };
        let mut binary = is_binary.then(|| BinaryRows { types, waiting: BytesMut::new(), has_begun: false });
        let receiving = async {
            let mut lot = BytesMut::new();
            loop {
                let is_last = match (self.receive(false).await?, &mut binary) {
                    (Frontend::CopyData(more), Some(binary)) => binary.convert(&more.data, &mut lot).map(|()| false)?,
                    (Frontend::CopyData(more), None) => {
                        lot.put(more.data);
                        false
                    }
                    (Frontend::CopyDone(_), Some(binary)) if !binary.waiting.is_empty() => {
                        return Err(Failure::new(BAD_COPY, "the data ends inside a row"));
                    }
                    (Frontend::CopyDone(_), _) => true,
                    (Frontend::Sync(_) | Frontend::Flush(_), _) => false,
                    (Frontend::CopyFail(why), _) => {
                        return Err(Failure::new("57014", format!("the client gave up the COPY: {}", why.message)));
                    }
                    _ => return Err(Failure::fatal(PROTOCOL_VIOLATION, "that message is out of place in a COPY")),
                };
                // If nobody takes them, the load has failed and will say why.
                if is_last || lot.len() >= LOT_BYTES {
                    let _ = sender.send(Some(lot.split().freeze())).await;
                }
                if is_last {
                    let _ = sender.send(None).await;
                    return Ok(());
                }
            }
        };
        let ((), rows) = unless_cancelled(futures::future::try_join(receiving, loading), cancelled).await?;
        self.pass_on_notices().await.map(|()| Reply::Done(format!("COPY {rows}")))
    }

    pub async fn copy_out(&mut self, copy: &ClientCopy) -> Result<Reply> {
        let (is_binary, spelling) = (is_format(copy, "binary"), Spelling::of(copy)?);
        let not_a_query = || Failure::new(NOT_SUPPORTED, "COPY TO STDOUT takes a table, a view or one query");
        if super::connection::statements_of(&copy.query)?.len() != 1
            || !(is_query(&verb(&copy.query)) || self.columns_of(&copy.query).await?.is_some())
        {
            return Err(not_a_query());
        }
        let reply =
            Box::pin(self.run(&copy.query, false)).await.map_err(|failure| Failure { position: None, ..failure });
        let Reply::Rows(batches) = reply? else { return Err(not_a_query()) };
        let (schema, mut rows) = (batches.schema(), Rows::new(batches, None, &[is_binary.into()])?);
        let (width, mut line, mut count) = (schema.fields().len(), BytesMut::new(), 0);
        let begin = CopyOutResponse::new(is_binary.into(), width as i16, vec![is_binary.into(); width]);
        self.wire.send(Backend::CopyOutResponse(begin)).await?;
        let data = |line: &mut BytesMut| Backend::CopyData(CopyData::new(line.split().freeze()));
        if is_binary {
            line.put_slice(BINARY_HEADER);
        } else if option(copy, "header").is_some_and(|header| ["true", "on", "1"].contains(&&header.to_lowercase()[..]))
        {
            spelling.put_row(&mut line, schema.fields().iter().map(|field| Some(field.name().as_bytes())));
            self.wire.send(data(&mut line)).await?;
        }
        while let Some(row) = self.next_row(&mut rows).await? {
            if is_binary {
                line.put_i16(row.field_count);
                line.put(row.data);
            } else {
                let mut fields = &row.data[..];
                spelling.put_row(&mut line, std::iter::from_fn(|| take_field(&mut fields)));
            }
            self.wire.send(data(&mut line)).await?;
            count += 1;
        }
        if is_binary {
            line.put_i16(BINARY_END);
            self.wire.send(data(&mut line)).await?;
        }
        self.wire.send(Backend::CopyDone(CopyDone::new())).await?;
        Ok(Reply::Done(format!("COPY {count}")))
    }
}
