//! Elements and their functions as C expressions, in the terms of `prelude.cu`.

use shardwright_graph::ElementType::{self, *};
use shardwright_graph::{BinaryOp, Comparison, Literal, Op, UnaryOp};

/// A C expression without effects, which needs no brackets around it.
#[derive(Clone)]
pub(super) struct Scalar {
    pub text: String,
    pub element: ElementType,
}

/// The C type of `element`, if kernels can compute with it.
pub(super) fn c_type(element: ElementType) -> Option<&'static str> {
    Some(match element {
        Bool => "bool",
        I8 | I16 | I32 | I64 | BF16 | F16 | F32 | F64 => element.name(),
        UI8 => "u8",
        UI16 => "u16",
        UI32 => "u32",
        UI64 => "u64",
        F8E5M2 => "f8e5m2",
        F8E4M3FN => "f8e4m3fn",
        _ => return None,
    })
}

/// The type in which functions of `element` are computed.
pub(super) fn widened(element: ElementType) -> ElementType {
    if is_narrow(element) { F32 } else { element }
}

fn is_narrow(element: ElementType) -> bool {
    element.is_float() && element.bits() < 32
}

impl Scalar {
    pub fn zero(element: ElementType) -> Option<Self> {
        Some(Self { text: format!("{}()", c_type(element)?), element })
    }

    /// The one value of `literal`, unless it has several.
    pub fn constant(literal: &Literal, element: ElementType) -> Option<Self> {
        let (name, bits) = (c_type(element)?, literal.bits_at(element, 0).filter(|_| literal.is_splat(element))?);
        let float = || literal.float_at(element, 0).filter(|value| value.is_finite());
        let text = match element {
            F32 if let Some(value) = float() => format!("{:?}f", value as f32),
            F64 if let Some(value) = float() => format!("{value:?}"),
            _ if element.is_float() => format!("bit_cast<{name}>(u{}({bits:#x}))", element.bits()),
            I64 | UI64 => format!("{name}({:#x}ull)", bits as u64),
            _ => format!("{name}({})", literal.integer_at(element, 0)?),
        };
        Some(Self { text, element })
    }

    /// `op` of `operands`, as an `element`.
    pub fn apply(op: &Op, operands: &[Self], element: ElementType) -> Option<Self> {
        let first = operands.first()?;
        let wide: Vec<_> = operands.iter().map(Self::wide).collect();
        let call = |name: &str| format!("op_{name}({})", wide.join(", "));
        let exact = |text| Some(Self { text, element });
        let text = match *op {
            Op::Convert => return first.convert(element),
            Op::Select => return exact(format!("({} ? {} : {})", first.text, operands[1].text, operands[2].text)),
            Op::BitcastConvert if first.element.bits() == element.bits() => {
                return exact(format!("bit_cast<{}>({})", c_type(element)?, first.text));
            }
            Op::Compare { direction, total_order: true } if first.element.is_float() => {
                format!("(total_order({}) {} total_order({}))", wide[0], symbol(direction), wide[1])
            }
            Op::Compare { direction, .. } => format!("({} {} {})", wide[0], symbol(direction), wide[1]),
            Op::ReducePrecision { exponent_bits, mantissa_bits } if matches!(element, BF16 | F32 | F64) => {
                format!("reduce_precision({}, {}, {})", wide[0], exponent_bits.clamp(1, 64), mantissa_bits.min(64))
            }
            Op::Clamp | Op::Fma => call(op.name()),
            Op::Unary(function) if has_unary(function, first.element) => call(op.name()),
            Op::Binary(function) if has_binary(function, first.element) => call(op.name()),
            _ => return None,
        };
        Self { text, element: widened(element) }.convert(element)
    }

    pub fn convert(&self, element: ElementType) -> Option<Self> {
        let (name, wide) = (c_type(element)?, self.wide());
        let text = match (widened(self.element), element) {
            _ if self.element == element => self.text.clone(),
            (from, to) if from == to => wide,
            (_, Bool) => format!("({wide} != 0)"),
            (F32, _) if is_narrow(element) => format!("{name}::nearest({wide})"),
            _ if is_narrow(element) => format!("{name}::nearest(round_to_odd({wide}))"),
            (F32 | F64, _) if element.is_integer() => format!("saturate<{name}>({wide})"),
            _ => format!("{name}({wide})"),
        };
        Some(Self { text, element })
    }

    fn wide(&self) -> String {
        if is_narrow(self.element) { format!("{}.wide()", self.text) } else { self.text.clone() }
    }
}

fn symbol(direction: Comparison) -> &'static str {
    match direction {
        Comparison::Eq => "==",
        Comparison::Ne => "!=",
        Comparison::Ge => ">=",
        Comparison::Gt => ">",
        Comparison::Le => "<=",
        Comparison::Lt => "<",
    }
}

fn has_unary(op: UnaryOp, element: ElementType) -> bool {
    use UnaryOp::*;
    match op {
        Not => !element.is_float(),
        CountLeadingZeros | Popcnt => element.is_integer(),
        Abs | Negate | Sign | Square => element != Bool,
        Cbrt | Ceil | Cosine | Exponential | ExponentialMinusOne | Floor | Imag | IsFinite | Log | LogPlusOne => {
            element.is_float()
        }
        Logistic | Real | RoundNearestAfz | RoundNearestEven | Rsqrt | Sine | Sqrt | Tan | Tanh => element.is_float(),
        Acos | Acosh | Asin | Asinh | Atan | Atanh | Cosh | Erf | ErfInv | Erfc | Lgamma | Sinh => element.is_float(),
        _ => false,
    }
}

fn has_binary(op: BinaryOp, element: ElementType) -> bool {
    use BinaryOp::*;
    match op {
        Add | Maximum | Minimum | Multiply => true,
        And | Or | Xor => !element.is_float(),
        Divide | Power | Remainder | Subtract => element != Bool,
        ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => element.is_integer(),
        Atan2 => element.is_float(),
        NextAfter => matches!(element, F32 | F64),
        _ => false,
    }
}
