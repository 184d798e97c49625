//! From files and arguments to single statements.

use std::io::Read;
use std::path::Path;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::args::Input;
use crate::engine::Engine;

const QUERY_STARTS: [Keyword; 4] = [Keyword::SELECT, Keyword::WITH, Keyword::VALUES, Keyword::FROM];

/// One statement, without its semicolon.
pub struct Statement {
    pub sql: String,
    /// The query that it is, or whose rows it writes: that of an `INSERT`, a `COPY` or a `CREATE TABLE AS`.
    pub query: Option<String>,
    /// Its first few tokens, as keywords.
    keywords: Vec<Keyword>,
    file: Option<String>,
    line: u64,
    /// A short name: its file's, with a number if the file has several queries.
    pub name: String,
}

impl Statement {
    pub fn starts_with(&self, any_of: &[Keyword]) -> bool {
        self.keywords.first().is_some_and(|first| any_of.contains(first))
    }

    pub fn is_query(&self) -> bool {
        self.starts_with(&QUERY_STARTS)
    }

    pub fn creates_external_table(&self) -> bool {
        self.starts_with(&[Keyword::CREATE])
            && self
                .keywords
                .iter()
                .take_while(|word| ![Keyword::TABLE, Keyword::VIEW].contains(word))
                .any(|word| *word == Keyword::EXTERNAL)
    }

    pub fn locate(&self, error: DataFusionError) -> DataFusionError {
        match &self.file {
            Some(file) => error.context(format!("the statement at {file}:{} failed", self.line)),
            None => error,
        }
    }
}

/// All statements of the input. Every file is read before any statement runs.
pub fn statements(input: &Input, engine: &Engine) -> Result<Vec<Statement>> {
    if input.reads_stdin() {
        engine.reserve_stdin();
    }
    let dialect = engine.dialect()?;
    let mut all = Vec::new();
    for path in &input.file {
        let file = path.display().to_string();
        let mut statements =
            split(&read(path)?, dialect.as_ref()).map_err(|error| error.context(format!("in {file}")))?;
        for statement in &mut statements {
            statement.file = Some(file.clone());
        }
        all.extend(named(statements, &path.file_stem().unwrap_or_default().to_string_lossy()));
    }
    let commands =
        input.commands.iter().map(|sql| split(sql, dialect.as_ref())).collect::<Result<Vec<_>>>()?;
    all.extend(named(commands.into_iter().flatten().collect(), "query"));
    Ok(all)
}

fn named(mut statements: Vec<Statement>, name: &str) -> Vec<Statement> {
    let several = statements.iter().filter(|statement| statement.query.is_some()).count() > 1;
    for (query, number) in statements.iter_mut().filter(|statement| statement.query.is_some()).zip(1..) {
        query.name = if several { format!("{name}#{number}") } else { name.to_owned() };
    }
    statements
}

fn read(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    decode(
        std::fs::File::open(path).map_err(|error| exec_datafusion_err!("can't read {name}: {error}"))?,
        &name,
    )
}

/// The text of a script, with or without a byte-order mark, and with any line ends.
pub fn decode(mut source: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).map_err(|error| exec_datafusion_err!("can't read {name}: {error}"))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return exec_err!("{name} isn't UTF-8 text: save it as UTF-8");
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(if text.starts_with("#!") { format!("--{text}") } else { text })
}

fn tokenize(text: &str, dialect: &dyn Dialect) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(dialect, text).tokenize_with_location().map_err(ParserError::from)?;
    Ok(tokens.into_iter().filter(|token| !matches!(token.token, Token::Whitespace(_))).collect())
}

/// Whether the text ends a statement, or holds none.
pub fn is_complete(text: &str, dialect: &dyn Dialect) -> bool {
    tokenize(text, dialect)
        .is_ok_and(|tokens| tokens.last().is_none_or(|last| last.token == Token::SemiColon))
}

/// Cuts at the semicolons that aren't inside strings, quoted names or comments.
pub fn split(text: &str, dialect: &dyn Dialect) -> Result<Vec<Statement>> {
    let mut chars = text.char_indices().peekable();
    let mut here = Location::new(1, 1);
    // Locations are asked for in order, so one pass over the text finds them all.
    let mut offset = |location: Location| {
        while here < location
            && let Some((_, char)) = chars.next()
        {
            here = if char == '\n' {
                Location::new(here.line + 1, 1)
            } else {
                Location::new(here.line, here.column + 1)
            };
        }
        chars.peek().map_or(text.len(), |(offset, _)| *offset)
    };
    let tokens = tokenize(text, dialect)?;
    let statements = tokens.split(|token| token.token == Token::SemiColon).filter_map(|tokens| {
        let (start, end) = (tokens.first()?.span.start, tokens.last()?.span.end);
        let keywords = tokens.iter().filter(|token| token.token != Token::LParen).take(5).map(keyword);
        let (start_at, query) = (offset(start), query_in(tokens));
        let query = query.and_then(|query| {
            Some(text[offset(query.first()?.span.start)..offset(query.last()?.span.end)].to_owned())
        });
        Some(Statement {
            sql: text[start_at..offset(end)].to_owned(),
            query,
            keywords: keywords.collect(),
            file: None,
            line: start.line,
            name: String::new(),
        })
    });
    Ok(statements.collect())
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    match &token.token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// See [`Statement::query`]. Rows that a statement spells out are none.
fn query_in(tokens: &[TokenWithSpan]) -> Option<&[TokenWithSpan]> {
    let first_word =
        |tokens: &[TokenWithSpan]| tokens.iter().find(|token| token.token != Token::LParen).map(keyword);
    let after = |wanted: Keyword| {
        tokens.iter().position(|token| keyword(token) == wanted).map(|at| &tokens[at + 1..])
    };
    let query = match first_word(tokens)? {
        word if QUERY_STARTS.contains(&word) => return Some(tokens),
        Keyword::COPY => {
            let mut depth = 0;
            let end = tokens[1..].iter().position(|token| {
                depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
                depth == 0
            });
            &tokens[1..end? + 2]
        }
        Keyword::INSERT => {
            let mut rests = (1..tokens.len()).map(|at| &tokens[at..]);
            rests.find(|rest| first_word(rest).is_some_and(|word| QUERY_STARTS.contains(&word)))?
        }
        Keyword::CREATE if tokens.iter().take(5).any(|token| keyword(token) == Keyword::TABLE) => {
            after(Keyword::AS)?
        }
        _ => return None,
    };
    first_word(query).filter(|word| QUERY_STARTS.contains(word) && *word != Keyword::VALUES).map(|_| query)
}
