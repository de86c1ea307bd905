"""Control streams for the tests."""

import jaxvpc

DATA = """ID,TIME,AMT,DV,WT,OCC
1,0,100,.,60,1
1,1,0,3.1,60,1
1,6,0,1.7,60,1
1,12,100,.,60,2
1,20,0,1.4,60,2
2,0,200,.,90,1
2,2,0,4.4,90,1
2,24,0,0.2,90,2
"""
PARTS = {
    "PROBLEM": "a test",
    "INPUT": "ID TIME AMT DV WT OCC",
    "DATA": "data.csv IGNORE=@",
    "SUBROUTINES": "ADVAN1 TRANS2",
    "MODEL": None,
    "PK": "CL=THETA(1)*EXP(ETA(1))\nV=THETA(2)*WT/70\nS1=V",
    "DES": None,
    "ERROR": "Y=F*(1+EPS(1))",
    "THETA": "(0,4) ; CL\n(0,30) ; V",
    "OMEGA": "0.09 ; IIV_CL",
    "SIGMA": "0.04",
}
PHENO = """$PROBLEM phenobarbital
$INPUT ID TIME AMT WGT APGR DV EVID MDV
$DATA data.csv IGNORE=@
$SUBROUTINES ADVAN1 TRANS2
$PK
SIZE = WGT
IF (APGR.LT.5) THEN
  SIZE = SIZE*(1 + THETA(3))
END IF
CL = THETA(1)*WGT*EXP(ETA(1))
V = THETA(2)*SIZE*EXP(ETA(2))
S1 = V
$ERROR
IPRED = F
Y = IPRED + IPRED*EPS(1)
$THETA (0, 0.01) ; cl
       (0, 2)    ; v
       (-1, 0.1) ; apgar
$OMEGA 0.1 0.1
$SIGMA 0.1
$ESTIMATION METHOD=1 INTERACTION
$COVARIANCE
$TABLE ID TIME AMT WGT APGR IPRED PRED CWRES NOAPPEND FILE=run.tab
"""


def text(**changes):
    return "".join(f"${name} {body}\n" for name, body in (PARTS | changes).items() if body is not None)


def write(folder, data=DATA, **changes):
    (folder / "data.csv").write_text(data, "utf-8")
    (folder / "run.mod").write_text(text(**changes), "utf-8")
    return folder / "run.mod"


def load(folder, data=DATA, **changes):
    return jaxvpc.read_nonmem(write(folder, data, **changes))
